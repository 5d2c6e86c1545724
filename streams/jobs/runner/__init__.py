"""The tool runner: the process, on the user's side, that makes the calls."""
