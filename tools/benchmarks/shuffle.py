"""Row maps that shuffle tables far larger than the memory: time, bytes read and requests."""

import json
import sys

from tools.benchmarks import scale, tf_side
from tools.benchmarks.cloud import Runs, emulated
from tools.benchmarks.harness import (
    CAPPED,
    GIB,
    RESHARD,
    Bench,
    Command,
    measure,
    size_of,
    write_tables,
)

_SIDE = [sys.executable, "-m", "tools.benchmarks.shuffle"]
_TABLES, _WIDTH = ("t000", "t001", "t002", "t003"), 64
_NARROW_ROWS, _NARROW_WIDTH = 50_000_000, 8
_CHECKED_ROWS = 20_000


def run(bench: Bench) -> None:
    with bench.on_tmpfs() as in_memory:
        if bench.wants(case := "tmpfs, every table shuffled"):
            _every_table(in_memory, case)
        if bench.wants(case := "tmpfs, 50M narrow rows shuffled, 30 times --memory"):
            _narrow(in_memory, case)
    for scheme in "gs", "s3":
        if bench.wants(case := f"{scheme}, one table of 1 GiB shuffled"):
            with emulated(scheme) as runs:
                _in_a_bucket(bench, runs, case)
    if bench.wants(case := "disk, 20 GiB shuffled with --memory 32MiB under a 1 GiB cap"):
        _ten_times(bench, case)


def _convert(source: object, result: object, *flags: object) -> Command:
    return [RESHARD, "convert", source, f"{result}/", "--to=v5p-32", "--batch-size=128", *flags]


def _row_maps(bench: Bench, tables: tuple[str, ...], rows: int) -> list[str]:
    measure([*_SIDE, "order", path := bench.folder / "order.npy", rows])
    return [f"--row-map={table}={path}" for table in tables]


def _rows(size: float) -> int:
    """Returns the rows of each of the usual tables, if they take `size` bytes with their slots."""
    return int(size) // (2 * len(_TABLES) * _WIDTH * 4)


def _every_table(bench: Bench, case: str) -> None:
    size = 2 * GIB * bench.scale
    source, rows = bench.nearby(tf_side.checkpoint(bench, size)), _rows(size)
    shuffle, (copy,) = _row_maps(bench, _TABLES, rows), bench.race(bench.copy(source))
    for name, flags, at_most in (case, [], 3), (f"{case}, --memory 32MiB", ["--memory=32MiB"], 4):
        (ours,) = bench.race(_convert(source, bench.out, *shuffle, *flags))
        bench.report_against(name, ours, copy, at_most)
        bench.report(f"{name}, bytes read", ours.bytes_read / size_of(source), "x the source")
    verify = measure([RESHARD, "verify", source, bench.out, *shuffle])
    bench.report_against(f"{case}, verify, one run", verify, copy, at_most=None)


def _narrow(bench: Bench, case: str) -> None:
    rows, table = int(_NARROW_ROWS * bench.scale), bench.folder / "t.npy"
    measure([*_SIDE, "narrow", table, rows])
    size, result = table.stat().st_size, bench.out / "t.npy"
    flags = [*_row_maps(bench, ("t",), rows), f"--memory={size // 30}"]
    ours = bench.once([RESHARD, "convert", table, result, *flags])
    measure([*_SIDE, "check", table, result, bench.folder / "order.npy"])
    detail = f"{ours.seconds:.1f} s, {ours.peak_mib:.0f} MiB"
    bench.report(f"{case}, bytes read", ours.bytes_read / size, "x the table", detail, at_most=4)


def _in_a_bucket(bench: Bench, runs: Runs, case: str) -> None:
    rows = int(GIB * bench.scale) // (_WIDTH * 4)
    local = bench.input(
        f"one-table-{rows}",
        lambda folder: write_tables(folder, {"t": (rows, _WIDTH)}, "--drop-slots"),
    )
    source, shuffle = runs.url("source"), _row_maps(bench, ("t",), rows)
    runs.convert(local, source, devices=8)
    runs.measure(_convert(source, runs.fresh_out()))
    plain = runs.requests
    ours = runs.measure(_convert(source, runs.fresh_out(), *shuffle))
    share = runs.bytes_moved / (2 * size_of(local))
    detail = (
        f"{runs.requests} against {plain}, {share:.2f} x a copy's bytes, {ours.peak_mib:.0f} MiB"
    )
    bench.report(f"{case}, requests", runs.requests / plain, "x a plain one's", detail, at_most=10)
    runs.measure([RESHARD, "verify", local, runs.url(runs.out), *shuffle])


def _ten_times(bench: Bench, case: str) -> None:
    source, rows = scale.tenfold(bench), 10 * _rows(2 * GIB * bench.scale)
    flags = [*_row_maps(bench, _TABLES, rows), "--memory=32MiB", "--json"]
    ours = bench.once([*CAPPED, *_convert(source, bench.out, *flags)])
    measure([*_SIDE, "check", source, bench.out, bench.folder / "order.npy"])
    size, scratch = size_of(source), json.loads(ours.output)["scratch_bytes"]
    detail = f"{ours.seconds:.0f} s, {ours.peak_mib:.0f} MiB, {scratch / size:.2f} x in scratch"
    bench.report(f"{case}, bytes read", ours.bytes_read / size, "x the source", detail, at_most=4)


def main(step: str, *words: str) -> None:
    """Runs the steps with large arrays, which would count toward a later child's peak memory."""
    import numpy as np

    import reshard

    random = np.random.default_rng(0)
    if step == "order":
        np.save(words[0], random.permutation(int(words[1])))
    elif step == "narrow":
        np.save(words[0], random.random((int(words[1]), _NARROW_WIDTH), np.float32))
    else:
        before, after = (reshard.open(path).tables for path in words[:2])
        order = np.load(words[2], mmap_mode="r")
        ids = random.integers(0, len(order), _CHECKED_ROWS // len(before))
        for name, table in before.items():
            np.testing.assert_array_equal(after[name][ids], table[order[ids]])


if __name__ == "__main__":
    main(*sys.argv[1:])
