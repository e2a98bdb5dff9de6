"""`convert` of an Orbax checkpoint beside the library's converter, and what zstd would buy."""

import subprocess
import time

import zstandard

from tools.benchmarks.harness import MIB, RESHARD, ROOT, Bench, Sample, measure

LIBRARY = [ROOT / ".venv-jax/bin/python", "-m", "tools.benchmarks.jax_side"]
CASE = "1 GB Orbax, 8 to 16 devices"


def run(bench: Bench) -> None:
    if not bench.wants(CASE):
        return
    subprocess.run([ROOT / "tests/peers/jax/setup"], check=True)
    source = bench.folder / "source"
    measure([*LIBRARY, "write", source, int(1e9 * bench.scale)])
    theirs = bench.once([*LIBRARY, "convert", source, bench.out])
    convert = [RESHARD, "convert", source, bench.out, "--to", "v5p-32"]
    copy, ours = bench.race(bench.copy(source), convert)
    measure([RESHARD, "verify", source, bench.out])
    detail = f"{ours.seconds:.2f} s against {theirs.seconds:.1f} s and {theirs.peak_mib:.0f} MiB"
    speedup = theirs.seconds / ours.seconds
    bench.report(CASE, speedup, "x faster than jax-tpu-embedding", detail, at_least=5)
    bench.report(f"{CASE}, peak memory", ours.peak_mib, "MiB", at_most=400)
    bench.report(f"{CASE}, with decoding", ours.seconds / copy.seconds, "x cp + sync")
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
