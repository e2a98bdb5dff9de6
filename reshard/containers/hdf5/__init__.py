"""HDF5 files as Keras writes them: alone, as a sharded set, in an archive or in a folder."""

WEIGHTS, INDEX, ARCHIVE = ".weights.h5", ".weights.json", ".keras"
SUFFIXES = (WEIGHTS, INDEX, ARCHIVE)
LEGACY_SUFFIXES = (".h5", ".hdf5")
"""The endings of a file in the form of Keras 2, which Keras 3 still reads and writes."""
