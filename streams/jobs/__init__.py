"""Batches and tool loops: the job runner, its API on the edge, and the tool runner."""
