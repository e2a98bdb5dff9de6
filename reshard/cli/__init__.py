"""The `reshard-checkpoint` command: flags and rendering."""
