"""Geometry with no I/O: where rows lie, how tables stack, what TPU slices are called."""
