"""`convert` and `verify` beside a copy, on tmpfs, which hides none of their work, and on disk."""

import sys
from pathlib import Path

import numpy as np

from tools.benchmarks import dlrm, tf_side
from tools.benchmarks.harness import (
    GIB,
    RESHARD,
    Bench,
    Command,
    Sample,
    measure,
    size_of,
    write_tables,
)


def run(bench: Bench) -> None:
    with bench.on_tmpfs() as in_memory:
        for store, here in ("tmpfs", in_memory), ("disk", bench):
            for name, case in ("plain", _plain), ("workers", _workers), ("DLRM", _dlrm):
                if bench.wants(f"{store}, {name}"):
                    case(here, store)
    if bench.wants("planning DLRM"):
        _plan_dlrm(bench)


def _convert(source: Path, result: Path, devices: int, *flags: str) -> Command:
    target = ["--devices", devices, "--cores-per-device=4", "--batch-size=128"]
    return [RESHARD, "convert", source, f"{result}/", *target, *flags]


def _time(bench: Bench, command: Command, repeats: int = 0) -> Sample:
    return bench.race(command, repeats=repeats)[0]


def _checkpoints(bench: Bench) -> tuple[Path, Path, int]:
    """Returns the source, its conversion to 16 devices, and the rows of each table."""
    size, result = int(2 * GIB * bench.scale), bench.folder / "result"
    source = bench.nearby(tf_side.checkpoint(bench, size))
    measure(_convert(source, result, 16))
    return source, result, size // (8 * 4 * 64)


def _plain(bench: Bench, store: str) -> None:
    source, result, rows = _checkpoints(bench)
    np.save(order := bench.folder / "order.npy", np.random.default_rng(0).permutation(rows))
    shuffle = [f"--row-map={table}={order}" for table in ("t000", "t001")]

    def to(devices: int, *flags: str) -> Command:
        return _convert(source, bench.out, devices, *flags)

    copy, verify = _time(bench, bench.copy(source)), [RESHARD, "verify", source, result]
    samples = {}
    # The last two numbers are the targets on tmpfs and on disk.
    for case, command, edits, *targets in [
        ("to 16 devices", to(16), [], 1.1, 1.25),
        ("to 64 devices", to(64), [], 1.1, 1.25),
        ("to 8,192 cores", to(2048), [], 2, 2),
        ("half of the bytes under a shuffled row map", to(16, *shuffle), shuffle, 3, 3),
        ("convert --verify", to(16, "--verify"), None, 2.3, 2.3),
        ("verify", verify, None, 1.25, 1.25),
    ]:
        samples[case] = _time(bench, command)
        bench.report_against(f"{store}, {case}", samples[case], copy, targets[store == "disk"])
        if edits is not None:
            measure([RESHARD, "verify", source, bench.out, *edits])
    share = samples["verify"].bytes_read / (size_of(source) + size_of(result))
    bench.report(f"{store}, verify, bytes read", share, "x both checkpoints", at_most=1.05)
    peak = max(sample.peak_mib for sample in samples.values())
    bench.report(f"{store}, peak memory", peak, "MiB", at_most=256)


def _workers(bench: Bench, store: str) -> None:
    (source, result, rows), in_memory = _checkpoints(bench), store == "tmpfs"
    for case, command in {
        "convert": _convert(source, bench.out, 16),
        "verify": [RESHARD, "verify", source, result],
        "doubling a table": _convert(source, bench.out, 16, f"--resize=t000={2 * rows}"),
    }.items():
        # On disk these wait for the disk, so they have no target, and one run will do.
        repeats = 0 if in_memory else 1
        one, two = (_time(bench, [*command, f"--workers={n}"], repeats) for n in (1, 2))
        detail = f"{two.seconds:.2f} s against {one.seconds:.2f} s"
        gain, target = one.seconds / two.seconds, 1.6 if in_memory else None
        bench.report(f"{store}, {case}, two workers", gain, "x as fast", detail, at_least=target)
        if in_memory:
            _serial_share(bench, f"{store}, {case}, serial share", [*command, "--workers=1"])


def _serial_share(bench: Bench, case: str, command: Command) -> None:
    """The part of a run with one worker that more workers cannot shorten."""

    def profile(flag: str) -> tuple[int, int]:
        """How many samples found the main thread, and how many found a worker in a task."""
        spy, log = Path(sys.executable).with_name("py-spy"), bench.folder / "profile"
        options = ["--rate=200", "--format=raw", "--nonblocking", f"--output={log}", flag]
        # py-spy may report a failure when it sees the process end, so its log is what counts.
        bench.once(["sh", "-c", '"$@"; test -s "$0"', log, spy, "record", *options, "--", *command])
        stacks = [line.rpartition(" ") for line in log.read_text().splitlines()]
        log.unlink()
        main = sum(int(count) for stack, _, count in stacks if "Thread._bootstrap" not in stack)
        return main, sum(int(count) for stack, _, count in stacks if ";run_task (" in stack)

    (total, in_tasks), (_, with_gil) = profile("--idle"), profile("--gil")
    outside, holding = 100 * (total - in_tasks) / total, 100 * with_gil / total
    detail = f"{outside:.1f}% outside the workers, start-up included; {holding:.1f}% with the GIL"
    bench.report(case, outside + holding, "%", detail, at_most=10)


def _dlrm(bench: Bench, store: str) -> None:
    size = int(2 * GIB * bench.scale)
    stored = bench.input(f"dlrm-{size}", lambda folder: write_tables(folder, dlrm.shapes(size)))
    source = bench.nearby(stored)
    copy, ours = _time(bench, bench.copy(source)), _time(bench, _convert(source, bench.out, 16))
    bench.report_against(f"{store}, DLRM to 16 devices", ours, copy, at_most=1.25)
    measure([RESHARD, "verify", source, bench.out])


def _plan_dlrm(bench: Bench) -> None:
    hollow = bench.folder / "hollow"
    measure([sys.executable, "-m", "tools.benchmarks.hollow_checkpoint", "dlrm", hollow / "ckpt"])
    ours = _time(bench, _convert(hollow, bench.out, 128, "--dry-run"))
    detail = f"{size_of(hollow) / 1e9:.0f} GB, {ours.peak_mib:.0f} MiB"
    bench.report("planning DLRM, 32 to 128 devices", ours.seconds, "s", detail, at_most=10)
