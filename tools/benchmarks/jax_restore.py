"""A JAX job that restores on another topology, beside the library's own two ways to restore."""

import json
import subprocess

from tools.benchmarks.harness import GIB, ROOT, Bench, measure

PYTHON = [ROOT / ".venv-jax/bin/python", "-m"]
CASE = "JAX restore, 1 GiB, 8 to 16 devices"


def run(bench: Bench) -> None:
    if not bench.wants(CASE):
        return
    subprocess.run([ROOT / "tests/peers/jax/setup"], check=True)
    source, size = bench.folder / "source", int(GIB * bench.scale)
    measure([*PYTHON, "tools.benchmarks.jax_side", "write", source, size])
    figures = {}
    for way, repeats in (("plain", bench.repeats), ("ours", bench.repeats), ("library", 1)):
        output = measure(
            [*PYTHON, "tools.benchmarks.jax_restore_side", source, size, way, min(repeats, 3)]
        ).output
        figures[way] = json.loads(output.splitlines()[-1])
    ours, plain, library = figures["ours"], figures["plain"], figures["library"]

    def against(other: dict[str, float]) -> str:
        return " against ".join(
            f"{at['seconds']:.2f} s and {at['extra_mib']:.0f} MiB extra" for at in (ours, other)
        )

    ratio, speedup = ours["seconds"] / plain["seconds"], library["seconds"] / ours["seconds"]
    bench.report(CASE, ratio, "x a restore with no resharding", against(plain), at_most=1.5)
    unit = "x faster than restore_cross_topology_checkpoint"
    bench.report(f"{CASE}, beside the library", speedup, unit, against(library), at_least=3)
