"""Quantized exports, beside a script that quantizes the same file with FBGEMM's operator."""

import os
import sys
import time
from pathlib import Path

from tools.benchmarks.harness import GIB, RESHARD, Bench, Command, measure, peer_python

_TABLES, _WIDTH = 4, 64


def run(bench: Bench) -> None:
    for bits in (8, 4):
        if bench.wants(case := f"2 GiB, quantized to int{bits}"):
            source = bench.input("torchrec-floats", lambda folder: _write(bench, folder))
            _race(bench, case, source / "model.pt", bits)


def _write(bench: Bench, folder: Path) -> None:
    measure(_in_torch("write", folder, int(2 * GIB * bench.scale)))


def _race(bench: Bench, case: str, source: Path, bits: int) -> None:
    result, dtype = bench.out / "result.pt", f"--dtype=int{bits}"
    theirs, ours = bench.race(
        _in_torch("quantize", source, result, bits), [RESHARD, "convert", source, result, dtype]
    )
    measure([RESHARD, "verify", source, result, dtype])
    detail = (
        f"{ours.seconds:.2f} s against {theirs.seconds:.2f} s and {theirs.peak_mib:.0f} MiB, "
        f"of which {float(theirs.output):.2f} s were imports"
    )
    bench.report(case, ours.seconds / theirs.seconds, "x FBGEMM", detail, at_most=2)
    bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=256)


def _in_torch(*words: object) -> Command:
    return [peer_python("torch"), "-m", "tools.benchmarks.quantize", *words]


def write(folder: str, size: str) -> None:
    import torch

    rows = int(size) // (_TABLES * _WIDTH * 4)
    keys = [f"ebc.embedding_bags.t{index}.weight" for index in range(_TABLES)]
    Path(folder).mkdir()
    torch.save({key: torch.randn(rows, _WIDTH) for key in keys}, f"{folder}/model.pt")


def quantize(source: str, result: str, bits: str) -> None:
    """Does the least that FBGEMM needs: it neither reorders the rows' bytes nor measures errors."""
    started = time.perf_counter()
    import fbgemm_gpu  # noqa: F401
    import torch

    print(time.perf_counter() - started)
    operator = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
    tables = torch.load(source, mmap=True)
    with open(result, "wb") as file:
        torch.save({key: operator(rows, int(bits)) for key, rows in tables.items()}, file)
        file.flush()
        os.fsync(file.fileno())


if __name__ == "__main__":
    {"write": write, "quantize": quantize}[sys.argv[1]](*sys.argv[2:])
