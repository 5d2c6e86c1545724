"""Tables that grow with the work, kept on disk so that memory does not."""

import sqlite3


def scratch_database(schema: str) -> sqlite3.Connection:
    """It has a small cache, and a file in TMPDIR that goes with the connection or the process."""
    database = sqlite3.connect("", isolation_level=None)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -512; {schema}")
    return database
