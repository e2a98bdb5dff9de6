"""Runs plans: the row mover, checksums, executors and the journal."""
