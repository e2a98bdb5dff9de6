"""A JAX job that restores on another topology, beside the library's own two ways to restore."""

import json

from tools.benchmarks.harness import GIB, Bench, measure, peer_python
from tools.benchmarks.jax import checkpoint

PLAIN_CASE = "JAX restore, 1 GiB, 8 to 16 devices"
# On 16 CPU devices the library's way needs over 30 times the tables' size in memory.
LIBRARY_CASE = "JAX restore, 128 MiB, 8 to 16 devices"


def run(bench: Bench) -> None:
    if bench.wants(PLAIN_CASE):
        ratio, detail = _race(bench, GIB, "plain", min(bench.repeats, 3))
        bench.report(PLAIN_CASE, ratio, "x a restore with no resharding", detail, at_most=1.5)
    if bench.wants(LIBRARY_CASE):
        ratio, detail = _race(bench, GIB // 8, "library", 1)
        unit = "x faster than restore_cross_topology_checkpoint"
        bench.report(LIBRARY_CASE, 1 / ratio, unit, detail, at_least=3)


def _race(bench: Bench, size: int, rival: str, repeats: int) -> tuple[float, str]:
    """Our time over the rival's, and the figures of both."""
    restore = [peer_python("jax"), "-m", "tools.benchmarks.jax_restore_side"]
    restore += checkpoint(bench, size)
    outputs = (measure([*restore, way, repeats]).output for way in ("ours", rival))
    ours, theirs = (json.loads(output.splitlines()[-1]) for output in outputs)
    figures = (
        f"{at['seconds']:.2f} s and {at['extra_mib']:.0f} MiB extra" for at in (ours, theirs)
    )
    return ours["seconds"] / theirs["seconds"], " against ".join(figures)
