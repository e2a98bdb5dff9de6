"""Each file of each format is damaged in each way. The outcome is a refusal or the exact result."""

import random
import shutil

import pytest
import tensorflow as tf

import reshard
from reshard.errors import ReshardError
from tests.support.files import contents
from tests.support.formats import QUANTIZERS, WRITERS, sweep_over
from tests.support.tf_job import Job
from tests.support.values import read_values

JOB = Job(3, 1, {"a": (30, 8), "b": (9, 8), "c": (50, 5)})
# What docs/reliability.md says that a format cannot show.
UNNOTICED = {
    "safetensors": {"flip", "swap"},
    "torchsnapshot": {"flip", "swap"},
    "keras": {"flip", "swap"},
    "npy": {"flip", "swap"},
    "torch": {"swap"},
    "int8": {"swap"},
    "parquet": {"swap"},
    "dcp": {"swap"},
    "dcp-sparsecore": {"swap"},
}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for step in (1, 2):
        JOB.save(folder / f"{step}/ckpt", seed=step, step=tf.Variable(step), note=tf.Variable("x"))
    return folder


def damaged(data, other, rng):
    yield "remove", None
    yield from (("truncate", data[:size]) for size in {0, len(data) // 2, max(0, len(data) - 1)})
    if other is not None:
        yield "swap", other
    for position in rng.sample(range(len(data)), min(len(data), 5 + len(data) // 60, 60)):
        flipped = data[position] ^ 1 << rng.randrange(8)
        yield "flip", data[:position] + bytes([flipped]) + data[position + 1 :]


@sweep_over(WRITERS | QUANTIZERS)
def test_each_file_damaged_in_each_way(steps, tmp_path, writer):
    (name, flags), rng = (WRITERS | QUANTIZERS)[writer], random.Random(0)
    for step in ("1", "2"):
        if writer == "tf":
            shutil.copytree(steps / step, tmp_path / step)
        else:
            reshard.convert(steps / step, tmp_path / step / name, **flags)

    def result():
        if writer in QUANTIZERS:
            reshard.verify(tmp_path / "1" / name)
            tables = read_values(tmp_path / "1" / name)
            return {table: slots["parameters"].tobytes() for table, slots in tables.items()}
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        reshard.convert(tmp_path / "1" / name, tmp_path / "out/ckpt", to="v6e-2", format="tf")
        tables = read_values(tmp_path / "out")
        cells = [(t, slot, array.tobytes()) for t in tables for slot, array in tables[t].items()]
        if writer.startswith(("dcp", "parquet")):
            # Its metadata has no checksum, so a name may change. No row may.
            return sorted(data for _, _, data in cells)
        return contents(tmp_path / "out") if writer == "tf" else cells

    exact, others, wrong, refused = result(), contents(tmp_path / "2"), [], 0
    for file, data in contents(tmp_path / "1").items():
        path = tmp_path / "1" / file
        for harm, bad in damaged(data, others.get(file), rng):
            path.unlink() if bad is None else path.write_bytes(bad)
            try:
                if result() != exact and harm not in UNNOTICED.get(writer, ()):
                    wrong.append((file, harm))
            except ReshardError:
                refused += 1
                assert not (tmp_path / "out/ckpt.index").exists()
        path.write_bytes(data)
    assert wrong == []
    assert refused >= 4
