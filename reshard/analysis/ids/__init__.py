"""Streams a sample of ids from an .npz file, a Parquet file or a folder of Parquet files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from reshard import storage
from reshard.analysis.ids import npz, parquet
from reshard.analysis.ids.column import Column
from reshard.errors import RefusedError


@contextlib.contextmanager
def open_columns(path: str) -> Iterator[Mapping[str, Column]]:
    """Each array or column by its name, ready to be read once from front to back."""
    with storage.store_for(path).reader() as reader:
        if info := storage.stat(path):
            start = storage.read_range(path, 0, min(4, info.size))
            if start.startswith(b"PK"):
                yield npz.read_columns(path, reader)
            elif start == b"PAR1":
                yield parquet.read_columns(path, [path], reader)
            else:
                raise RefusedError(
                    f"--ids: {path} is neither an .npz file nor Parquet. Save an array for each "
                    "table, as in np.savez('ids.npz', user=user_ids, item=item_ids)."
                )
        elif parts := _parquet_files(path):
            yield parquet.read_columns(path, parts, reader)
        else:
            raise RefusedError(f"--ids: there is no file, and no folder of Parquet, at {path}.")


def _parquet_files(folder: str) -> list[str]:
    """Spark and Dask keep their own notes under names that start with `_` or a dot."""
    return [
        f"{folder}/{name}"
        for name in storage.walk(folder)
        if name.endswith(".parquet") and not any(p.startswith(("_", ".")) for p in name.split("/"))
    ]
