"""The worker: reads `requests`, drives an engine, and writes the tape."""
