"""Parquet files with a column of ids and a column of vectors, through pyarrow."""

from types import ModuleType

from reshard.errors import import_extra

ID, VECTORS = "id", "embedding"
NOTE, HISTORY = b"reshard_tables", b"reshard_history"
"""The entries of the schema's metadata that say which table it is, and where that came from."""


def libraries() -> tuple[ModuleType, ModuleType]:
    """Returns `pyarrow` and `pyarrow.parquet`."""
    parquet = import_extra("pyarrow.parquet", "parquet", "Parquet")
    return import_extra("pyarrow", "parquet", "Parquet"), parquet
