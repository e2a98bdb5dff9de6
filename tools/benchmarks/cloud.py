"""Object stores, emulated on 127.0.0.1 behind a proxy that counts requests and can delay them."""

import contextlib
import json
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support import stores
from tests.support.proxy import Proxy
from tools.benchmarks import tf_side
from tools.benchmarks.harness import GIB, MIB, RESHARD, Bench, Command, Sample, measure, size_of

_DELAY_SECONDS = 0.03
_MEMORY_MIB = 128


@dataclass
class Runs:
    """Measures commands that go through the proxy and write below `out`."""

    proxy: Proxy
    out: str = ""
    requests: int = 0
    bytes_moved: int = 0

    def url(self, key: str) -> str:
        return f"{self.proxy.bucket.url}/{key}"

    def measure(self, command: Command, delay: float = 0) -> Sample:
        self.proxy.delay = delay
        self.proxy.requests.clear()
        sample = measure(command, self.proxy.environment)
        self.requests = len(self.proxy.requests)
        self.bytes_moved = sum(request.sent + request.received for request in self.proxy.requests)
        self.proxy.delay = 0
        return sample

    def fresh_out(self) -> str:
        for key in self.proxy.bucket.keys(self.out) if self.out else ():
            self.proxy.bucket.delete(key)
        self.out = f"out-{uuid.uuid4().hex[:6]}"
        return self.url(self.out)

    def convert(
        self, source: object, destination: object, devices: int, delay: float = 0
    ) -> Sample:
        target = ["--devices", devices, "--cores-per-device", 4] if devices else ["--to=unsharded"]
        return self.measure([RESHARD, "convert", source, f"{destination}/ckpt", *target], delay)

    def interpreter_mib(self, source: str) -> float:
        return self.measure([RESHARD, "inspect", source]).peak_mib


@contextlib.contextmanager
def emulated(scheme: str) -> Iterator[Runs]:
    # moto would keep objects in files, which would time this machine's disk.
    server = stores.serve(scheme, MOTO_S3_DEFAULT_KEY_BUFFER_SIZE=str(GIB))
    with server as port, Proxy(stores.Bucket.create(scheme, port)) as proxy:
        yield Runs(proxy)


def run(bench: Bench) -> None:
    size = GIB * bench.scale
    for scheme in ("gs", "s3"):
        for name, case in (("32 to 64 cores", _reshard), ("1024 cores", _export_and_import)):
            if bench.wants(f"{scheme}, {name}"):
                with emulated(scheme) as runs:
                    case(bench, runs, tf_side.checkpoint(bench, size), f"{scheme}, {name}")
    for devices in (16, 64, 256):
        if bench.wants(case := f"TensorFlow's restore of streamed files, {4 * devices} cores"):
            with emulated("gs") as runs:
                _restore(bench, runs, case, size, devices)


def _reshard(bench: Bench, runs: Runs, local: Path, case: str) -> None:
    # An object per core. For each range of one huge object, moto would copy all of it.
    source, size = runs.url("source"), size_of(local)
    runs.convert(local, source, devices=8)

    def client() -> Sample:
        script = [sys.executable, "-m", "tools.benchmarks.cloud_client"]
        return runs.measure([*script, source, bench.out / "copy", runs.fresh_out()])

    baseline, delayed, ours = bench.race(
        client,
        lambda: runs.convert(source, runs.fresh_out(), 16, _DELAY_SECONDS),
        lambda: runs.convert(source, runs.fresh_out(), 16),
    )
    detail = f"{ours.seconds:.2f} s against {baseline.seconds:.2f} s"
    bench.report(case, ours.seconds / baseline.seconds, "x download + upload", detail, at_most=1.5)
    bench.report(f"{case}, bytes", runs.bytes_moved / (2 * size), "x a copy's", at_most=1.1)
    bench.report(f"{case}, requests", runs.requests * GIB / size, "per GiB", at_most=500)
    slowdown, detail = delayed.seconds / ours.seconds, f"{delayed.seconds:.2f} s"
    bench.report(f"{case}, 30 ms per request", slowdown, "x without", detail, at_most=1.3)
    converting = runs.requests
    _report_memory(bench, case, ours, runs.interpreter_mib(source))
    runs.measure([RESHARD, "verify", source, runs.url(runs.out)])
    ratio, detail = runs.requests / converting, f"{runs.requests} against {converting}"
    bench.report(f"{case}, verify's requests", ratio, "x convert's", detail, at_most=2)
    runs.measure([RESHARD, "verify", local, runs.url(runs.out)])


def _export_and_import(bench: Bench, runs: Runs, local: Path, case: str) -> None:
    runs.convert(local, runs.url("plain"), devices=0)
    for name, source, result, devices in (
        ("import", "plain", "sharded", 256),
        ("export", "sharded", "exported", 0),
    ):
        ours = runs.convert(runs.url(source), runs.url(result), devices)
        share = runs.bytes_moved / (2 * size_of(local))
        detail = f"{ours.seconds:.1f} s, {share:.2f} x a copy's bytes"
        bench.report(f"{case}, {name}", runs.requests, "requests", detail)
        _report_memory(bench, f"{case}, {name}", ours, runs.interpreter_mib(runs.url(source)))
    runs.measure([RESHARD, "verify", local, runs.url("exported")])


def _report_memory(bench: Bench, case: str, ours: Sample, interpreter_mib: float) -> None:
    above, detail = ours.peak_mib - interpreter_mib, f"{ours.peak_mib:.0f} MiB in all"
    bench.report(f"{case}, memory", above, "MiB above inspect", detail, at_most=_MEMORY_MIB)


def _restore(bench: Bench, runs: Runs, case: str, size: float, devices: int) -> None:
    """Both from a local disk, since TensorFlow's own client cannot be pointed at an emulator."""
    runs.convert(tf_side.checkpoint(bench, size), runs.fresh_out(), devices)
    ours = runs.proxy.bucket.download(runs.out, bench.folder / "streamed") / "ckpt"
    own = tf_side.checkpoint(bench, size, devices) / "ckpt"
    script = [sys.executable, "-m", "tools.benchmarks.cloud_restore", int(size), devices]
    theirs, streamed = json.loads(measure([*script, bench.repeats, own, ours]).output)
    detail = f"{streamed:.2f} s against {theirs:.2f} s for {size / MIB:.0f} MiB"
    bench.report(case, streamed / theirs, "x its own files", detail, at_most=1.25)
