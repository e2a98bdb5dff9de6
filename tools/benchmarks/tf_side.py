"""TensorFlow's part in the benchmarks, each call in a process of its own."""

import argparse
import os
import sys
from pathlib import Path

from tools.benchmarks.harness import Bench, Command, measure


def command(action: str, *paths: Path | str, size: float, devices: int, **options: int) -> Command:
    flags = [f"--{name}={value}" for name, value in options.items()]
    job = [f"--size={int(size)}", f"--devices={devices}", *flags]
    return [sys.executable, "-m", "tools.benchmarks.tf_side", action, *paths, *job]


def checkpoint(
    bench: Bench, size: float, devices: int = 8, slots: int = 1, tables: int = 4
) -> Path:
    """Returns a folder with stacked Adagrad tables of `size` bytes, under the prefix "ckpt"."""

    def write(folder: Path) -> None:
        options = {"size": size, "devices": devices, "slots": slots, "tables": tables}
        measure(command("write", folder / "ckpt", **options))

    return bench.input(f"tf-{int(size)}-{devices}-{slots}-{tables}", write)


def embedding(size: int, devices: int, cores: int = 4, tables: int = 4, width: int = 64, slots=1):
    """Not built yet."""
    os.environ["RESHARD_TEST_DEVICES"] = str(max(1, devices))
    from tests.support.tf_job import Job

    rows = size // ((1 + slots) * tables * width * 4)
    shapes = {f"t{index:03}": (rows, width) for index in range(tables)}
    return Job(devices or None, cores, shapes, "adagrad" if slots else "sgd", batch=128).embedding()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["write", "restore-and-save"])
    parser.add_argument("paths", nargs="+")
    for name in ("size", "devices", "cores", "tables", "width", "slots"):
        parser.add_argument(f"--{name}", type=int, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    action, paths = options.pop("action"), options.pop("paths")
    model = embedding(**options)

    import tensorflow as tf

    from tests.support.tf_job import build

    checkpoint = tf.train.Checkpoint(embedding=model)
    if action == "restore-and-save":
        checkpoint.read(paths[0]).expect_partial()
    build(model)
    if action == "write":
        for slots in model._variables.values():
            for variable in slots.values():
                for shard in getattr(variable, "values", [variable]):
                    shard.assign(tf.random.uniform(shard.shape, 0.1, 1))
    checkpoint.write(paths[-1])


if __name__ == "__main__":
    main()
