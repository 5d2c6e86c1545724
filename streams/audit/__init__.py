"""The audit: a ledger of records, an index of tool calls, replay, export and erasure."""
