"""From a request to the resources that a plan may use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from reshard import storage
from reshard.engine import executors
from reshard.engine.run import Resources
from reshard.resolve.request import Running


@contextlib.contextmanager
def resources(running: Running, paths: Iterable[str], connect: bool = True) -> Iterator[Resources]:
    """`paths` are those that the work will read or write."""
    distant = any(storage.store_for(path).distant for path in paths)
    # On a cluster, the memory is that of one task unless --workers says how many share it.
    usual = 1 if running.dask or running.executor else executors.default_workers(distant)
    with executors.connect(running.dask if connect else None, running.executor) as executor:
        yield Resources(running.memory, running.workers or usual, executor, running.progress)
