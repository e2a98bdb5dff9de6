"""TorchRec on SparseCore: converting, and restoring on more ranks, beside SparseCoreLoadPlanner."""

import json
import re
import sys
import time
from pathlib import Path

from tools.benchmarks.harness import GIB, RESHARD, Bench, measure, peer_python

_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_OLD_RANKS, _NEW_RANKS, _TABLES, _WIDTH = 2, 4, 4, 64
_CONVERTING = "2 GiB, TorchRec on SparseCore, 2 to 4 ranks, converted"
_RESTORING = "1 GiB, TorchRec on SparseCore, 2 to 4 ranks, restored"


def run(bench: Bench) -> None:
    if not bench.wants("TorchRec on SparseCore, converted and restored"):
        return
    command = [peer_python("torch"), "-m", __name__, bench.folder, int(GIB * bench.scale)]
    found = json.loads(measure([*command, bench.repeats], _ENVIRONMENT).output.splitlines()[-1])
    plain, ours, stock = (found[way] for way in ("plain", "ours", "stock"))

    def told(way: dict[str, float]) -> str:
        return f"{way['seconds']:.2f} s and {way['extra_mib']:.0f} MiB more on each rank"

    ratio, detail = ours["seconds"] / plain["seconds"], f"{told(ours)}, against {told(plain)}"
    bench.report(_RESTORING, ratio, "x dcp.load with no resharding", detail, at_most=1.5)
    ratio, detail = stock["seconds"] / ours["seconds"], f"against {told(stock)}"
    bench.report(_RESTORING, ratio, "x faster than SparseCoreLoadPlanner", detail, at_least=3)

    source, result = _doubled(bench), bench.out / "result"
    convert = [RESHARD, "convert", source, result, f"--to=v6e-{_NEW_RANKS}"]
    sample = bench.against_copy(_CONVERTING, source, convert, at_most=1.5)
    measure([RESHARD, "verify", source, result])
    bench.report(f"{_CONVERTING}, peak memory", sample.peak_mib, "MiB", at_most=256)


def _doubled(bench: Bench) -> Path:
    """The size at which every format is converted, and which the rival has no memory for."""
    rows, source = int(GIB * bench.scale) // (_TABLES * _WIDTH * 4), bench.folder / "doubled"
    growth = [f"--resize=t{index}={rows}" for index in range(_TABLES)]
    measure([RESHARD, "convert", bench.folder / "old", source, f"--to=v6e-{_OLD_RANKS}", *growth])
    return source


def _mib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_torch(folder: Path, size: int, repeats: int) -> None:
    """Saves a job with Adagrad's slots, and times three ways to restore it on more ranks."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torchrec.experimental.torch_tpu import SparseCoreLoadPlanner

    from reshard.adapter.torchrec import load
    from tests.peers.torch.torchrec_job import on_ranks
    from tests.peers.torchrec.tpu_job import TpuJob

    shapes = {f"t{index}": (size // (2 * _TABLES * _WIDTH * 4), _WIDTH) for index in range(_TABLES)}

    def save() -> None:
        job = TpuJob(shapes)
        job.save(folder / "old", state=job.model.state_dict())

    def timed(restore, count: int) -> dict[str, float]:
        seconds, extra = [], 0.0
        for _ in range(count):
            Path("/proc/self/clear_refs").write_text("5")
            dist.barrier()
            started, before = time.perf_counter(), _mib("VmRSS")
            restore()
            dist.barrier()
            seconds.append(time.perf_counter() - started)
            extra = max(extra, _mib("VmHWM") - before)
        return {"seconds": min(seconds), "extra_mib": extra}

    def restore() -> dict[str, dict[str, float]]:
        job = TpuJob(shapes)
        state = job.model.state_dict()
        (stack,) = (weight.detach().to_local() for weight in job.collection.table_weights.values())
        planner = SparseCoreLoadPlanner(job.cores, stacked_configs=job.collection.stacked_configs)
        ways = {"stock": timed(lambda: dcp.load(state, checkpoint_id=old, planner=planner), 1)}
        theirs = stack[::101].clone()
        job.save(folder / "new", state=state)
        ways["plain"] = timed(lambda: dcp.load(state, checkpoint_id=folder / "new"), repeats)
        stack.zero_()
        ways["ours"] = timed(lambda: load(state, old, job.model), repeats)
        assert torch.equal(stack[::101], theirs)
        return ways

    old = folder / "old"
    on_ranks(_OLD_RANKS, save)
    print(json.dumps(on_ranks(_NEW_RANKS, restore)[0]))


if __name__ == "__main__":
    in_torch(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
