"""The Parquet export beside a script that reads blocks with `reshard.open` and calls pyarrow."""

import sys

from tools.benchmarks.harness import GIB, RESHARD, Bench, measure, write_tables

WIDTH = 64
SCRIPT = """
import os
import sys
import pyarrow as pa
import pyarrow.parquet as pq
import reshard

table = reshard.open(sys.argv[1]).tables["t"]
schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32(), table.shape[1])})
with pq.ParquetWriter(sys.argv[2], schema) as writer:
    for start in range(0, len(table), 100_000):
        rows = table[start : start + 100_000]
        writer.write_table(pa.table([range(start, start + len(rows)), list(rows)], schema=schema))
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""


def run(bench: Bench) -> None:
    if bench.wants("export"):
        _export(bench)


def _export(bench: Bench) -> None:
    shapes = {"t": (int(GIB * bench.scale) // (4 * WIDTH), WIDTH)}
    source = bench.input(f"one-table-{shapes['t'][0]}", lambda path: write_tables(path, shapes))
    out = bench.out / "t.parquet"
    theirs, ours = bench.race(
        [sys.executable, "-c", SCRIPT, source, out], [RESHARD, "convert", source, out]
    )
    measure([RESHARD, "verify", source, out])
    detail = (
        f"{ours.seconds:.2f} s and {ours.peak_mib:.0f} MiB against {theirs.seconds:.2f} s and "
        f"{theirs.peak_mib:.0f} MiB; "
        f"CPU {ours.cpu_seconds:.2f} s against {theirs.cpu_seconds:.2f} s"
    )
    ratio = theirs.seconds / ours.seconds
    bench.report("Parquet export, 1 GiB", ratio, "x faster than a script", detail, at_least=2)
