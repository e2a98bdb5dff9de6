"""`reshard.register()` as the coordinator of three real gRPC workers, beside a plain restore."""

import json
import os
import sys
import time
from pathlib import Path

from tools.benchmarks import tf_side
from tools.benchmarks.harness import GIB, MIB, RESHARD, ROOT, Bench, Command, measure, size_of

DEFAULT_MEMORY, TIGHT_MEMORY = 4 * GIB, 256 * MIB
LARGE_SHARD = 2.1 * GIB
# An allocator that kept what an earlier restore freed would hide what the next one needs.
_FREE_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "131072", "TF_ENABLE_ONEDNN_OPTS": "0"}


def run(bench: Bench) -> None:
    for old, new in (4, 3), (8, 16):
        if bench.wants(case := f"pod, 1 GiB, {old} to {new} devices"):
            _compare(bench, case, int(GIB * bench.scale), old, new)
    if bench.wants(case := "pod, counts"):
        _counts(bench, case)
    if bench.wants(case := "pod, one shard of 2.1 GiB"):
        coordinator, _ = _coordinator(bench, int(LARGE_SHARD * bench.scale), old=2, new=1, slots=0)
        _, ours = _race([*coordinator, 1, DEFAULT_MEMORY])
        bench.report(case, ours["seconds"], "s")


def _compare(bench: Bench, case: str, size: int, old: int, new: int) -> None:
    coordinator, stored = _coordinator(bench, size, old, new, slots=1)
    plain, ours = _race([*coordinator, bench.repeats, DEFAULT_MEMORY])
    _, tight = _race([*coordinator, 1, TIGHT_MEMORY], _FREE_AT_ONCE)
    detail = f"{ours['seconds']:.2f} s against {plain['seconds']:.2f} s"
    bench.report(case, ours["seconds"] / plain["seconds"], "x a plain restore", detail, at_most=2)
    share = 100 * max(ours["by_coordinator"], tight["by_coordinator"]) / stored
    bench.report(f"{case}, on the coordinator", share, "% of the bytes", at_most=5)
    read = max(ours["by_workers"], tight["by_workers"]) / stored
    bench.report(f"{case}, workers read", read, "x the source", at_most=2)
    allowed = (TIGHT_MEMORY + stored / (2 * old)) / MIB
    bench.report(f"{case}, extra memory", tight["extra_mib"], "MiB on a worker", at_most=allowed)


def _counts(bench: Bench, case: str) -> None:
    """Reports what carries over to a real pod, at two sizes whose slices are many blocks."""
    messages = []
    for size in 32 * MIB, 256 * MIB:
        coordinator, stored = _coordinator(bench, int(size * bench.scale), old=4, new=3, slots=1)
        _, ours = _race([*coordinator, 1, 16 * MIB])
        messages.append(ours["messages"])
    share = ours["between_workers"] / stored
    bench.report(f"{case}, bytes between workers", share, "x the source", at_most=1)
    growth, detail = messages[1] / messages[0], f"{messages[1]} against {messages[0]}"
    unit = "x with 8 times the rows"
    bench.report(f"{case}, the coordinator's messages", growth, unit, detail, at_most=1.25)


def _coordinator(bench: Bench, size: int, old: int, new: int, slots: int) -> tuple[Command, int]:
    """Returns the command without its last two arguments, and the size of its source."""
    source = tf_side.checkpoint(bench, size, old, slots, _tables(new))
    bench.clear()
    fitting = bench.out / "ckpt"
    measure([RESHARD, "convert", source, fitting, "--devices", new, "--cores-per-device", 4])
    program = [ROOT / "tools/on-loopback", sys.executable, "-m", __name__]
    return [*program, fitting, source / "ckpt", size, new, slots], size_of(source)


def _race(coordinator: Command, environment: dict[str, str] | None = None) -> list[dict]:
    return json.loads(measure(coordinator, environment).output.splitlines()[-1])


def _tables(devices: int) -> int:
    """TensorFlow would split a stack of several to keep a large shard under 2 GiB."""
    return 1 if devices == 1 else 4


def _status_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def main(
    fitting: str, source: str, size: str, devices: str, slots: str, repeats: str, memory: str
) -> None:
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
        messages = pod.on_sockets(os.getpid(), "data_segs_out")
        sent = sum(pod.on_sockets(pid, "bytes_sent") for pid in workers)
        sent -= pod.on_sockets(os.getpid(), "bytes_received")
        return [ours, sum(map(pod.bytes_read, workers)), messages, sent]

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
        started = time.perf_counter()
        tf.train.Checkpoint(embedding=model).read(prefix).assert_consumed()
        tf.test.experimental.sync_devices()
        seconds = time.perf_counter() - started
        spent = [after - was for after, was in zip(counts(), before, strict=True)]
        extra = max(_status_mib(pid, "VmHWM") - was for pid, was in zip(workers, held, strict=True))
        digest = on_each_shard(lambda shard: tf.fingerprint(shard[None]).numpy().tobytes().hex())
        names = "by_coordinator", "by_workers", "messages", "between_workers"
        found = {"seconds": seconds, "extra_mib": extra, "digest": digest}
        return found | dict(zip(names, spent, strict=True))

    def fastest(prefix: str) -> dict:
        _, *runs = [restore(prefix) for _ in range(int(repeats) + 1)]
        seconds = min(run["seconds"] for run in runs)
        return runs[-1] | {"seconds": seconds, "extra_mib": max(run["extra_mib"] for run in runs)}

    plain = fastest(fitting)
    reshard.register(memory=int(memory))
    ours = fastest(source)
    if ours["digest"] != plain["digest"]:
        raise SystemExit("The adapter restored other values than TensorFlow's plain path.")
    print(json.dumps([plain, ours]))


if __name__ == "__main__":
    main(*sys.argv[1:])
