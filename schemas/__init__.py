"""Log events, API requests and replies, and settings."""
