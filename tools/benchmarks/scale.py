"""Large checkpoints, awkward shapes, and planning alone."""

import sys
from pathlib import Path

import numpy as np

from tools.benchmarks import tf_side
from tools.benchmarks.harness import CAPPED, GIB, RESHARD, Bench, Command, measure, write_tables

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


def make_source(bench: Bench, tables: int, width: int, cores: int) -> Path:
    """Returns 2 GiB of tables: the usual ones laid out anew, or new ones of another shape."""
    size, source = int(2 * GIB * bench.scale), bench.folder / "source"
    if (tables, width) == (4, 64):
        measure(convert(tf_side.checkpoint(bench, size), source, cores))
        return source
    shape = (size // (8 * tables * width), width)
    return write_tables(source, {f"t{index:03}": shape for index in range(tables)})


def tenfold(bench: Bench) -> Path:
    """Returns 20 GiB: each row of the usual tables ten times, which is quicker than new rows."""
    size = int(2 * GIB * bench.scale)

    def write(folder: Path) -> None:
        rows = np.arange(size // (8 * 4 * 64), dtype=np.int32)
        with (row_map := bench.folder / "tenfold.npy").open("wb") as file:
            # One array of that length would count toward the peak memory of every later child.
            header = {"descr": "<i4", "fortran_order": False, "shape": (10 * len(rows),)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines([rows.data] * 10)
        maps = [f"--row-map=t{index:03}={row_map}" for index in range(4)]
        measure(convert(tf_side.checkpoint(bench, size), folder, 32, *maps))

    return bench.input(f"tenfold-{size}", write)


def run(bench: Bench) -> None:
    for case, (tables, width, before, after) in SHAPES.items():
        if bench.wants(case):
            source = make_source(bench, tables, width, before)
            bench.against_copy(f"2 GiB, {case}", source, convert(source, bench.out, after), 2)
            measure([RESHARD, "verify", source, bench.out])
    if bench.wants("planning 10 TB"):
        _planning(bench)
    if bench.wants("20 GiB"):
        _growth(bench)


def _planning(bench: Bench) -> None:
    hollow = bench.folder / "hollow"
    measure([sys.executable, "-m", "tools.benchmarks.hollow_checkpoint", "10TB", hollow / "ckpt"])
    (ours,) = bench.race([*convert(hollow, bench.out, 8192), "--dry-run"], repeats=2)
    case = "planning 10 TB, 4,096 to 8,192 cores"
    bench.report(case, ours.seconds, "s", at_most=10)
    bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=1024)


def _growth(bench: Bench) -> None:
    ratios, peaks, details = [], [], []
    for size, source in (2, tf_side.checkpoint(bench, 2 * GIB * bench.scale)), (20, tenfold(bench)):
        commands = bench.copy(source), convert(source, bench.out, 64)
        repeats = 3 if size == 2 else min(bench.repeats, 3)
        baseline, ours = bench.race(*([*CAPPED, *c] for c in commands), repeats=repeats)
        ratios.append(ours.seconds / baseline.seconds)
        peaks.append(ours.peak_mib)
        details.append(f"{size} GiB: {ours.seconds:.2f} s against {baseline.seconds:.2f} s")
    measure([RESHARD, "verify", source, bench.out])
    case = "20 GiB under a 1 GiB cap"
    bench.report(case, ratios[1] / ratios[0], "x the ratio at 2 GiB", "; ".join(details), 1.2)
    memory = f"{peaks[1]:.0f} MiB against {peaks[0]:.0f} MiB"
    bench.report(f"{case}, peak memory", peaks[1] / peaks[0], "x that at 2 GiB", memory, 1.1)
