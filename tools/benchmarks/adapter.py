"""A restore through `reshard.register()`, beside the stock adapter and one that needs neither.

The figures are those of `restore` and `build` alone: importing TensorFlow would flatter the ratios.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from tools.benchmarks import tf_side
from tools.benchmarks.harness import GIB, MIB, RESHARD, Bench, Sample, measure, size_of

SMALL_BUDGET = 128 * MIB


def run(bench: Bench) -> None:
    size = int(GIB * bench.scale)
    for devices in (16, 64):
        if bench.wants(case := f"1 GiB, 8 to {devices} devices"):
            # No slots: the stock adapter would drop them, and so move only half as much.
            source = tf_side.checkpoint(bench, size, slots=0) / "ckpt"
            _compare(bench, case, source, size, devices)


def _compare(bench: Bench, case: str, source: Path, size: int, devices: int) -> None:
    def restore(prefix: Path, *flags: object):
        job = [prefix, f"--size={size}", f"--devices={devices}", *flags]
        return lambda: _sample([sys.executable, "-m", __name__, *job])

    fitting = bench.folder / "fitting" / "ckpt"
    target = ["--devices", devices, "--cores-per-device", 4, "--overwrite"]
    measure([RESHARD, "convert", source, fitting, *target])
    budget = int(SMALL_BUDGET * bench.scale)
    plain, ours, frugal = bench.race(
        restore(fitting),
        restore(source, "--register"),
        restore(source, "--register", f"--memory={budget}"),
    )
    if not plain.output == ours.output == frugal.output:
        raise RuntimeError(
            f"{case}: the adapter restored other values than TensorFlow's plain path"
        )

    stored = size_of(source.parent)
    detail = f"{ours.seconds:.2f} s against {plain.seconds:.2f} s"
    bench.report(case, ours.seconds / plain.seconds, "x a plain restore", detail, at_most=2)
    bench.report(f"{case}, bytes read", ours.bytes_read / stored, "x the source", at_most=1.05)
    small = f"{case}, memory={budget // MIB}MiB"
    detail = f"{frugal.seconds:.2f} s, {frugal.bytes_read / stored:.1f} x the source read"
    bench.report(small, frugal.seconds / plain.seconds, "x a plain restore", detail)
    extra = frugal.peak_mib - plain.peak_mib
    bench.report(f"{small}, peak", extra, "MiB over a plain restore", at_most=budget / MIB)
    if devices == 16:
        stock = bench.once(restore(source))
        detail = f"stock: {stock.seconds:.1f} s, {stock.bytes_read / stored:.1f} x the source read"
        bench.report(case, stock.seconds / ours.seconds, "x faster than stock", detail, at_least=25)


def _sample(command: list[object]) -> Sample:
    process = measure(command)
    seconds, bytes_read, digest = json.loads(process.output.splitlines()[-1])
    return Sample(seconds, process.peak_mib, bytes_read, digest)


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix")
    parser.add_argument("--register", action="store_true")
    for name in ("size", "devices", "memory"):
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    model = tf_side.embedding(arguments.size, arguments.devices, slots=0)

    import tensorflow as tf
    from fastcrc import crc32

    import reshard
    from tests.support.tf_job import build

    started, before = time.perf_counter(), _bytes_read()
    if arguments.register:
        reshard.register(memory=arguments.memory)
    tf.train.Checkpoint(embedding=model).read(arguments.prefix).expect_partial()
    build(model)
    seconds, bytes_read = time.perf_counter() - started, _bytes_read() - before
    digest = [
        crc32.iscsi(shard.numpy().tobytes())
        for _, slots in sorted(model._variables.items())
        for _, variable in sorted(slots.items())
        for shard in variable.values
    ]
    print(json.dumps([seconds, bytes_read, str(digest)]))


if __name__ == "__main__":
    main()
