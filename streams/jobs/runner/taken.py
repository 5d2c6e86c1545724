"""The attempts that a runner was given, so that it makes none twice."""

import time

from tokentape.streams.jobs.scratch import scratch_database

KEPT_SECONDS = 30 * 86_400
"""Five times as long as a tool loop can last."""


class Taken:
    """A receipt does not end the need to remember: a stale job runner may show a call again."""

    def __init__(self) -> None:
        self._attempts = scratch_database(
            "CREATE TABLE attempts (call, attempt, at, PRIMARY KEY (call, attempt)) WITHOUT ROWID;"
            "CREATE INDEX by_age ON attempts (at)"
        )

    def is_new(self, call: str, attempt: int) -> bool:
        """True only the first time that it is asked."""
        now = time.monotonic()
        self._attempts.execute("DELETE FROM attempts WHERE at < ?", (now - KEPT_SECONDS,))
        insert = "INSERT OR IGNORE INTO attempts VALUES (?, ?, ?)"
        return self._attempts.execute(insert, (call, attempt, now)).rowcount == 1
