"""Prints TensorFlow's best time to restore each prefix. Usage: SIZE DEVICES REPEATS PREFIX..."""

import json
import sys
import time

from tools.benchmarks import tf_side


def main() -> None:
    size, devices, repeats = map(int, sys.argv[1:4])
    model = tf_side.embedding(size, devices)

    import tensorflow as tf

    from tests.support.tf_job import build

    checkpoint = tf.train.Checkpoint(embedding=build(model))

    def restore(prefix: str) -> float:
        started = time.perf_counter()
        checkpoint.read(prefix).assert_consumed()
        return time.perf_counter() - started

    rounds = [[restore(prefix) for prefix in sys.argv[4:]] for _ in range(repeats + 1)]
    print(json.dumps([min(times) for times in zip(*rounds[1:], strict=True)]))


main()
