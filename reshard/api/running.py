"""From the running keywords to the resources that a plan may use."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator

from reshard.api.options import RunOptions
from reshard.engine import executors
from reshard.engine.run import DEFAULT_MEMORY, Resources
from reshard.errors import RefusedError
from reshard.units import format_size, parse_count, parse_size

_LEAST_MEMORY = 64 << 10


def parse_memory(memory: int | str | None) -> int:
    size = DEFAULT_MEMORY if memory is None else parse_size(memory, "--memory")
    if size < _LEAST_MEMORY:
        raise RefusedError(
            f"--memory is {format_size(size)}, and any run needs {format_size(_LEAST_MEMORY)}. "
            "Give a unit, as in 512MiB."
        )
    return size


@contextlib.contextmanager
def resources(options: RunOptions, remote: bool, connect: bool = True) -> Iterator[Resources]:
    memory, workers = parse_memory(options.get("memory")), options.get("workers")
    dask, executor = options.get("dask"), options.get("executor")
    if dask and executor:
        raise RefusedError("Give dask= or executor=, not both.")
    if workers is not None:
        count = parse_count(workers, "--workers")
    else:
        # On a cluster, the memory is that of one task unless --workers says how many share it.
        count = 1 if dask or executor else executors.default_workers(remote)
    with executors.connect(dask if connect else None, executor) as running_on:
        yield Resources(memory, count, running_on, options.get("progress"))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("reshard").warning("%s", warning)
