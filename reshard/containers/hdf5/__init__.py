"""HDF5 files as Keras writes them: alone, as a sharded set or in an archive."""
