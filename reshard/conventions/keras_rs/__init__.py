"""How keras-rs names, stacks and describes its tables, in HDF5 files and in Orbax alike."""
