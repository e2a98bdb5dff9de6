"""Orbax steps: trees of zarr arrays, with OCDBT or without."""
