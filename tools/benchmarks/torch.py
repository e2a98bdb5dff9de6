"""To safetensors and from a distributed checkpoint, beside `cp` + `sync` and PyTorch's own tool."""

import sys
from pathlib import Path

from tools.benchmarks import tf_side
from tools.benchmarks.harness import GIB, RESHARD, Bench, Command, measure, peer_python

_RANKS, _TABLES, _WIDTH = 4, 4, 64


def run(bench: Bench) -> None:
    size = int(2 * GIB * bench.scale)

    def convert(case: str, source: Path, *flags: str) -> float:
        command = [RESHARD, "convert", source, bench.out / "result", *flags]
        ours = bench.against_copy(case, source, command, at_most=1.5)
        measure([RESHARD, "verify", source, bench.out / "result"])
        bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=256)
        return ours.seconds

    if bench.wants(case := "2 GiB, SparseCore to safetensors"):
        convert(case, tf_side.checkpoint(bench, size), "--format=safetensors")

    if bench.wants(case := "2 GiB, row-wise distributed checkpoint to SparseCore"):
        source = bench.folder / "source"
        measure(_in_torch("write", source, size), {"GLOO_SOCKET_IFNAME": "lo"})
        seconds = convert(case, source, "--format=tf", "--to=v5p-16")
        (stock,) = bench.race(_in_torch("gather", source, bench.out / "result.pt"), repeats=1)
        detail = f"{seconds:.2f} s against {stock.seconds:.1f} s and {stock.peak_mib:.0f} MiB"
        bench.report(case, stock.seconds / seconds, "x faster than dcp_to_torch_save", detail)


def _in_torch(*words: object) -> Command:
    return [peer_python("torch"), "-m", "tools.benchmarks.torch", *words]


def write(folder: str, size: str) -> None:
    """Tables with Adagrad's state under TorchRec's keys, each rank with a share of the rows."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    from tests.peers.torch.torchrec_job import on_ranks

    def save() -> None:
        mesh, state = init_device_mesh("cpu", (_RANKS,)), {}
        rows = int(size) // (2 * _TABLES * _WIDTH * 4 * _RANKS)
        for table in (f"t{index:03}" for index in range(_TABLES)):
            name = f"ebc.embedding_bags.{table}.weight"
            for key in (f"model.{name}", f"optim.state.{name}.{table}.momentum1"):
                state[key] = DTensor.from_local(torch.rand(rows, _WIDTH), mesh, [Shard(0)])
        dcp.save(state, checkpoint_id=folder)

    on_ranks(_RANKS, save)


def gather(folder: str, file: str) -> None:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, file)


if __name__ == "__main__":
    {"write": write, "gather": gather}[sys.argv[1]](*sys.argv[2:])
