"""The logs and every role that runs on them."""
