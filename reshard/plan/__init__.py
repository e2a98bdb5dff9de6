"""Stacks + the files that will hold them -> a frozen, picklable plan. No I/O happens here."""
