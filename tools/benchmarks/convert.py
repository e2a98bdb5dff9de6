"""`inspect` beside importing NumPy, and `convert` beside stock TensorFlow's restore and save."""

import sys

from tools.benchmarks import tf_side
from tools.benchmarks.harness import DEMO, GIB, RESHARD, Bench


def run(bench: Bench) -> None:
    if bench.wants("inspect"):
        commands = [sys.executable, "-c", "import numpy"], [RESHARD, "inspect", DEMO]
        numpy, ours = bench.race(*commands, repeats=3 * bench.repeats)
        detail = f"{ours.seconds:.3f} s against {numpy.seconds:.3f} s"
        bench.report("inspect", ours.seconds / numpy.seconds, "x import numpy", detail, at_most=3)

    if bench.wants("1 GiB beside TensorFlow"):
        size = GIB * bench.scale
        # No slots: stock TensorFlow would drop them, and so move only half as much.
        paths = tf_side.checkpoint(bench, size, slots=0) / "ckpt", bench.out / "ckpt"
        (ours,) = bench.race([RESHARD, "convert", *paths, "--devices=16", "--cores-per-device=4"])
        stock = bench.once(
            tf_side.command("restore-and-save", *paths, size=size, devices=16, slots=0)
        )
        detail = f"{ours.seconds:.2f} s against {stock.seconds:.1f} s and {stock.peak_mib:.0f} MiB"
        speedup = stock.seconds / ours.seconds
        bench.report("1 GiB, 8 to 16 devices", speedup, "x faster than stock", detail, at_least=30)
