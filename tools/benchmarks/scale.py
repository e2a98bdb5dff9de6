"""Large checkpoints, awkward shapes, and planning alone."""

import shutil
import sys
from pathlib import Path

from tools.benchmarks import tf_side
from tools.benchmarks.harness import CAPPED, GIB, RESHARD, Bench, Command, measure

# Tables, their width, and the source's and the target's cores. One core means unsharded.
SHAPES = {
    "1024 to 2048 cores": (4, 64, 1024, 2048),
    "1 to 1024 cores": (4, 64, 1, 1024),
    "1024 to 1 core": (4, 64, 1024, 1),
    "48 to 64 cores": (4, 64, 48, 64),
    "width 8": (4, 8, 32, 64),
    "500 small tables": (500, 64, 32, 64),
}


def convert(source: Path, target: Path, cores: int, *edits: str) -> Command:
    where = ["--to=unsharded"] if cores == 1 else [f"--to=v5p-{cores // 2}", "--batch-size=128"]
    return [RESHARD, "convert", source, f"{target}/", *where, *edits]


def make_source(bench: Bench, size: float, tables: int, width: int, cores: int) -> Path:
    """TensorFlow writes the rows. Laying them out for 256 devices is left to `convert`."""
    seed, source = bench.folder / "seed", bench.folder / "source"
    shutil.rmtree(source, ignore_errors=True)
    tf_side.write_checkpoint(seed, min(size, 2 * GIB), devices=0, tables=tables, width=width)
    rows = int(size) // (8 * tables * width)
    growth = [f"--resize=t{index:03}={rows}" for index in range(tables)] * (size > 2 * GIB)
    measure(convert(seed, source, cores, *growth, "--init=mean"))
    shutil.rmtree(seed)
    return source


def run(bench: Bench) -> None:
    for case, (tables, width, before, after) in SHAPES.items():
        if bench.wants(case):
            source = make_source(bench, 2 * GIB * bench.scale, tables, width, before)
            bench.against_copy(f"2 GiB, {case}", source, convert(source, bench.out, after), 2)
            measure([RESHARD, "verify", source, bench.out])
    if bench.wants("planning"):
        _planning(bench)
    if bench.wants("20 GiB"):
        _growth(bench)


def _planning(bench: Bench) -> None:
    hollow = bench.folder / "hollow"
    measure([sys.executable, "-m", "tools.benchmarks.hollow_checkpoint", "10TB", hollow / "ckpt"])
    (ours,) = bench.race([*convert(hollow, bench.out, 8192), "--dry-run"], repeats=3)
    case = "planning 10 TB, 4,096 to 8,192 cores"
    bench.report(case, ours.seconds, "s", at_most=10)
    bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=1024)
    shutil.rmtree(hollow)


def _growth(bench: Bench) -> None:
    ratios, peaks, details = [], [], []
    for size in (2, 20):
        bench.clear()
        source = make_source(bench, size * GIB * bench.scale, 4, 64, 32)
        commands = bench.copy(source), convert(source, bench.out, 64)
        baseline, ours = bench.race(*([*CAPPED, *c] for c in commands), repeats=3 * (size > 2))
        ratios.append(ours.seconds / baseline.seconds)
        peaks.append(ours.peak_mib)
        details.append(f"{size} GiB: {ours.seconds:.2f} s against {baseline.seconds:.2f} s")
    measure([RESHARD, "verify", source, bench.out])
    case = "20 GiB under a 1 GiB cap"
    bench.report(case, ratios[1] / ratios[0], "x the ratio at 2 GiB", "; ".join(details), 1.2)
    memory = f"{peaks[1]:.0f} MiB against {peaks[0]:.0f} MiB"
    bench.report(f"{case}, peak memory", peaks[1] / peaks[0], "x that at 2 GiB", memory, 1.1)
