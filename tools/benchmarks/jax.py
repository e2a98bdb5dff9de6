"""A compressed Orbax checkpoint: beside a copy, TensorStore and the library's own converter."""

import json
import sys
import time
from pathlib import Path

import zstandard

from tools.benchmarks.harness import GIB, MIB, RESHARD, Bench, Sample, measure, peer_python, size_of

_SIDE = ["-m", "tools.benchmarks.jax_side"]
_TENSORSTORE = [sys.executable, "-m", "tools.benchmarks.tensorstore_side"]
COMPRESSED = "tmpfs, compressed Orbax"
CASE = "1 GiB Orbax, 8 to 16 devices"


def run(bench: Bench) -> None:
    if bench.wants(COMPRESSED):
        with bench.on_tmpfs() as in_memory:
            _compressed(in_memory)
    if bench.wants(CASE):
        _beside_the_library(bench)


def checkpoint(bench: Bench, size: float) -> tuple[Path, int]:
    """Returns a step that Orbax has saved from 8 devices, and the size of its tables."""
    # In whole MiB the tables have no padding on either side, which the rivals need.
    size = max(1, int(size * bench.scale) // MIB) * MIB

    def write(folder: Path) -> None:
        measure([peer_python("jax"), *_SIDE, "write", folder, size])

    return bench.input(f"orbax-{size}", write), size


def _compressed(bench: Bench) -> None:
    source = bench.nearby(checkpoint(bench, 2 * GIB)[0])
    result, case = bench.folder / "result", COMPRESSED
    convert = [RESHARD, "convert", source, f"{bench.out}/", "--to=v5p-32", "--json"]
    copy, ours = bench.race(bench.copy(source), convert)
    bench.out.rename(result)
    bench.report_against(f"{case}, to 16 devices", ours, copy, at_most=2)
    scratch = json.loads(ours.output)["scratch_bytes"] / MIB
    bench.report(f"{case}, scratch", scratch, "MiB", at_most=0)

    (verify,) = bench.race([RESHARD, "verify", source, result])
    bench.report_against(f"{case}, verify", verify, copy, at_most=2)
    share = verify.bytes_read / (size_of(source) + size_of(result))
    bench.report(f"{case}, verify, bytes read", share, "x both checkpoints", at_most=1.05)

    (theirs,) = bench.race([*_TENSORSTORE, "reshard", source, bench.out], repeats=2)
    measure([*_TENSORSTORE, "compare", result, bench.out])
    detail = f"{ours.seconds:.2f} s against {theirs.seconds:.2f} s and {theirs.peak_mib:.0f} MiB"
    bench.report(case, theirs.seconds / ours.seconds, "x faster than TensorStore", detail)


def _beside_the_library(bench: Bench) -> None:
    source, _ = checkpoint(bench, GIB)
    theirs = bench.once([peer_python("jax"), *_SIDE, "convert", source, bench.out])
    (ours,) = bench.race([RESHARD, "convert", source, bench.out, "--to", "v5p-32"])
    measure([RESHARD, "verify", source, bench.out])
    detail = f"{ours.seconds:.2f} s against {theirs.seconds:.1f} s and {theirs.peak_mib:.0f} MiB"
    speedup = theirs.seconds / ours.seconds
    bench.report(CASE, speedup, "x faster than jax-tpu-embedding", detail, at_least=5)
    bench.report(f"{CASE}, peak memory", ours.peak_mib, "MiB", at_most=400)
    _report_compression(bench, ours)


def _report_compression(bench: Bench, ours: Sample) -> None:
    """Compresses the result as Orbax would, in memory."""
    compressor, plain, packed, seconds = zstandard.ZstdCompressor(level=1), 0, 0, 0.0
    for path in bench.out.glob("*/model/d/*"):
        with path.open("rb") as file:
            while block := file.read(4 * MIB):
                started = time.process_time()
                packed += len(compressor.compress(block))
                seconds += time.process_time() - started
                plain += len(block)
    detail = f"for {seconds:.2f} s of CPU, beside a conversion of {ours.seconds:.2f} s"
    bench.report(f"{CASE}, zstd would save", 100 * (1 - packed / plain), "% of the bytes", detail)
