"""`fit` beside the library's preprocessing, and `--stats` and `diff` beside `verify`."""

import json
import sys

from tools.benchmarks.harness import DEMO, GIB, NO_DEMO_TABLES, RESHARD, Bench, measure, peer_python

SIDE = ["-m", "tools.benchmarks.analysis_side"]
TABLES, ROWS, IDS_PER_SAMPLE = 8, 10_000_000, 10
DEVICES, CORES, PER_DEVICE = 64, 4, 512


def run(bench: Bench) -> None:
    if bench.wants("fit"):
        _fit(bench)
    if bench.wants("inspect --stats and diff"):
        _health(bench)


def _fit(bench: Bench) -> None:
    sample, batches = bench.folder / "ids.npz", max(1, int(10 * bench.scale))
    ids = batches * DEVICES * PER_DEVICE * TABLES * IDS_PER_SAMPLE
    measure([sys.executable, *SIDE, "write", sample, batches])
    tables = [f"--add=t{index}={ROWS}x8" for index in range(TABLES)]
    target = ["--devices", DEVICES, "--cores-per-device", CORES, "--format", "orbax"]
    sampling = ["--ids", sample, "--batch-size", PER_DEVICE, "--json"]
    (ours,) = bench.race([RESHARD, "fit", DEMO, *NO_DEMO_TABLES, *tables, *target, *sampling])
    detail = f"{ids / 1e6:.0f}M ids in {ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
    bench.report("fit", ids / ours.seconds / 1e6, "M ids a second", detail, at_least=5)

    python = peer_python("jax")
    seconds, most = json.loads(measure([python, *SIDE, "preprocess", sample, batches]).output)
    (stack,) = json.loads(ours.output)["targets"][0]["stacks"]
    if stack["max_ids_per_partition"] != most:
        raise RuntimeError(f"fit found {stack['max_ids_per_partition']} ids, the library {most}.")
    detail = "its preprocessing calls alone, which also build the job's inputs"
    bench.report("fit, jax-tpu-embedding", ids / seconds / 1e6, "M ids a second", detail)


def _health(bench: Bench) -> None:
    """Every weight differs between the two, and every row is untrained: the most work for both."""
    rows = int(GIB * bench.scale) // (2 * 4 * 64 * 4)
    tables = [*NO_DEMO_TABLES, *(f"--add=t{index}={rows}x64" for index in range(4))]
    a, same, other = (bench.folder / name / "ckpt" for name in ("a", "same", "other"))
    measure([RESHARD, "convert", DEMO, a, "--to", "v5p-16", *tables])
    measure([RESHARD, "convert", a, same, "--to", "v5p-32"])
    measure([RESHARD, "convert", DEMO, other, "--to", "v5p-32", "--seed", 1, *tables])
    # `diff` exits with 1 when the tables differ.
    diff = ["sh", "-c", '"$0" diff "$1" "$2"; [ $? = 1 ]', RESHARD, a, other]
    for case, baseline, command in (
        ("inspect --stats", [RESHARD, "verify", a], [RESHARD, "inspect", a, "--stats"]),
        ("diff", [RESHARD, "verify", a, same], diff),
    ):
        theirs, ours = bench.race(baseline, command)
        detail = f"{ours.seconds:.2f} s against {theirs.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
        bench.report(f"{case}, 1 GiB", ours.seconds / theirs.seconds, "x verify", detail, at_most=2)
