"""`convert` beside `cp` + `sync` and beside stock TensorFlow's restore and save."""

import shutil
import sys

from tools.benchmarks import tf_side
from tools.benchmarks.harness import GIB, RESHARD, ROOT, Bench, Command, measure, size_of


def run(bench: Bench) -> None:
    source = bench.folder / "source"

    def to(devices: int) -> Command:
        target = ["--devices", devices, "--cores-per-device", 4]
        return [RESHARD, "convert", source / "ckpt", bench.out / "ckpt", *target]

    if bench.wants("inspect"):
        small = ROOT / "reshard/cli/demo_checkpoint/ckpt-1000"
        commands = [sys.executable, "-c", "import numpy"], [RESHARD, "inspect", small]
        numpy, ours = bench.race(*commands, repeats=15)
        detail = f"{ours.seconds:.3f} s against {numpy.seconds:.3f} s"
        bench.report("inspect", ours.seconds / numpy.seconds, "x import numpy", detail, at_most=3)

    if bench.wants("4 GiB"):
        tf_side.write_checkpoint(source, 4 * GIB * bench.scale)
        for devices in (16, 64):
            case = f"4 GiB, 8 to {devices} devices"
            ours = bench.against_copy(case, source, to(devices), at_most=1.25)
            measure([RESHARD, "verify", source, bench.out])
            bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=256)
            share = ours.bytes_read / size_of(source)
            bench.report(f"{case}, bytes read", share, "x the source", at_most=1.05)
        shutil.rmtree(source)

    if bench.wants("1 GiB"):
        size = GIB * bench.scale
        # No slots: stock TensorFlow would drop them, and so move only half as much.
        prefix = tf_side.write_checkpoint(source, size, slots=0)
        (ours,) = bench.race(to(16))
        paths = prefix, bench.out / "ckpt"
        stock = bench.once(
            tf_side.command("restore-and-save", *paths, size=size, devices=16, slots=0)
        )
        detail = f"{ours.seconds:.2f} s against {stock.seconds:.1f} s and {stock.peak_mib:.0f} MiB"
        speedup = stock.seconds / ours.seconds
        bench.report("1 GiB, 8 to 16 devices", speedup, "x faster than stock", detail, at_least=30)
