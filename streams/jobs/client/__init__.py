"""What `tokentape batch` does."""
