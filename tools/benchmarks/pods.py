"""`reshard.register()` as the coordinator of three real gRPC workers, beside a plain restore."""

import json
import os
import sys
import time
from pathlib import Path

from tools.benchmarks import tf_side
from tools.benchmarks.harness import GIB, MIB, RESHARD, ROOT, Bench, measure, size_of

MEMORY = 256 * MIB
LARGE_SHARD = 2.1 * GIB


def run(bench: Bench) -> None:
    for old, new in (4, 3), (8, 16):
        if bench.wants(case := f"pod, 1 GiB, {old} to {new} devices"):
            _compare(bench, case, int(GIB * bench.scale), old, new)
    if bench.wants(case := "pod, one shard of 2.1 GiB"):
        size = int(LARGE_SHARD * bench.scale)
        _, ours = _race(bench, size, old=2, new=1, slots=0, repeats=1)
        bench.report(case, ours["seconds"], "s")


def _compare(bench: Bench, case: str, size: int, old: int, new: int) -> None:
    plain, ours = _race(bench, size, old, new, slots=1, repeats=bench.repeats)
    stored = size_of(bench.folder / "source")
    detail = f"{ours['seconds']:.2f} s against {plain['seconds']:.2f} s"
    bench.report(case, ours["seconds"] / plain["seconds"], "x a plain restore", detail, at_most=2)
    share = 100 * ours["by_coordinator"] / stored
    bench.report(f"{case}, on the coordinator", share, "% of the bytes", at_most=5)
    bench.report(f"{case}, workers read", ours["by_workers"] / stored, "x the source", at_most=2)
    allowed = (MEMORY + stored / (2 * old)) / MIB
    bench.report(f"{case}, extra memory", ours["extra_mib"], "MiB on a worker", at_most=allowed)


def _race(bench: Bench, size: int, old: int, new: int, slots: int, repeats: int) -> list[dict]:
    tables = _tables(new)
    source = tf_side.write_checkpoint(
        bench.folder / "source", size, old, slots=slots, tables=tables
    )
    bench.clear()
    fitting = bench.out / "ckpt"
    target = ["--devices", new, "--cores-per-device", 4]
    measure([RESHARD, "convert", source, fitting, *target])
    coordinator = [ROOT / "tools/on-loopback", sys.executable, "-m", __name__]
    output = measure([*coordinator, fitting, source, size, new, slots, repeats]).output
    return json.loads(output.splitlines()[-1])


def _tables(devices: int) -> int:
    """TensorFlow would split a stack of several to keep a large shard under 2 GiB."""
    return 1 if devices == 1 else 4


def _status_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def main(fitting: str, source: str, size: str, devices: str, slots: str, repeats: str) -> None:
    import tensorflow as tf

    import reshard
    from tests.support import pod, tf_job

    workers = pod.connect()
    model = tf_job.build(
        tf_side.embedding(int(size), int(devices), slots=int(slots), tables=_tables(int(devices)))
    )
    shards = [s for at in model._variables.values() for whole in at.values() for s in whole.values]

    def counts() -> list[float]:
        ours = pod.bytes_read(os.getpid()) + pod.bytes_on_sockets(os.getpid())
        return [time.perf_counter(), ours, sum(map(pod.bytes_read, workers))]

    def on_each_shard(work) -> list:
        results = []
        for shard in shards:
            with tf.device(shard.device):
                results.append(work(shard))
        return results

    def restore(prefix: str) -> dict:
        on_each_shard(lambda shard: shard.assign(tf.fill(shard.shape, 1.0), read_value=False))
        tf.test.experimental.sync_devices()
        for pid in workers:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        held, before = [_status_mib(pid, "VmRSS") for pid in workers], counts()
        tf.train.Checkpoint(embedding=model).read(prefix).assert_consumed()
        tf.test.experimental.sync_devices()
        spent = [after - was for after, was in zip(counts(), before, strict=True)]
        extra = max(_status_mib(pid, "VmHWM") - was for pid, was in zip(workers, held, strict=True))
        digest = on_each_shard(lambda shard: tf.fingerprint(shard[None]).numpy().tobytes().hex())
        names = "seconds", "by_coordinator", "by_workers", "extra_mib", "digest"
        return dict(zip(names, (*spent, extra, digest), strict=True))

    def fastest(prefix: str) -> dict:
        _, *runs = [restore(prefix) for _ in range(int(repeats) + 1)]
        seconds = min(run["seconds"] for run in runs)
        return runs[-1] | {"seconds": seconds, "extra_mib": max(run["extra_mib"] for run in runs)}

    plain = fastest(fitting)
    reshard.register(memory=MEMORY)
    ours = fastest(source)
    if ours["digest"] != plain["digest"]:
        raise SystemExit("The adapter restored other values than TensorFlow's plain path.")
    print(json.dumps([plain, ours]))


if __name__ == "__main__":
    main(*sys.argv[1:])
