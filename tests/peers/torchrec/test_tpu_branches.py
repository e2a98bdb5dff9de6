"""The branches that only a device's tensors take, forced on the CPU."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.overrides import TorchFunctionMode

import reshard
from reshard.adapter.torchrec import load
from tests.peers.torch.torchrec_job import Job, on_ranks
from tests.peers.torchrec.tables import save, summary, trained_summary
from tests.peers.torchrec.tpu_job import TpuJob
from tests.support.values import assert_same

SHAPES = {"a": (9_000, 8), "b": (5_000, 5), "c": (3_000, 8)}


@pytest.fixture(autouse=True)
def as_if_on_a_device(monkeypatch):
    for module in ("filling", "loading"):
        monkeypatch.setattr(f"reshard.adapter.torchrec.{module}.is_on_host", lambda _: False)


class CopiesInto(TorchFunctionMode):
    """Records the bytes of each copy into a job's stacks and slots."""

    def __init__(self, job):
        super().__init__()
        self.sizes = []
        self._storages = {t.to_local().untyped_storage().data_ptr() for *_, t in job._stacks()}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        into = arguments[0] if function is torch.Tensor.copy_ else None
        if type(into) is torch.Tensor and into.untyped_storage().data_ptr() in self._storages:
            self.sizes.append(into.nbytes)
        return function(*arguments, **keywords or {})


def test_a_shard_is_copied_once_where_memory_allows(tmp_path):
    values = save(tmp_path, 2, SHAPES)

    def restored(memory):
        job = TpuJob(SHAPES, cores=4, rate=0.5)
        with CopiesInto(job) as copies:
            load(job.state(), tmp_path, job.model, memory=memory)
        assert_same(job.values(), values)
        assert summary(job) == trained_summary()
        return copies.sizes

    whole, by_cores, in_cores = on_ranks(2, lambda: list(map(restored, [None, 200_000, 66_000])))[0]
    assert (len(whole), len(by_cores), len(in_cores)) == (2, 4, 16)
    assert sum(whole) == sum(by_cores) == sum(in_cores)
    assert max(by_cores) <= 150_000 and max(in_cores) <= 49_500


def test_new_rows_keep_the_values_that_the_device_had(tmp_path):
    values = save(tmp_path, 2, SHAPES)

    def work():
        job = TpuJob(SHAPES | {"b": (5_100, 5), "new": (9, 8)})
        before = job.values()
        reshard.restore_tables(job.collection, tmp_path, memory=66_000)
        return before, job.values()

    before, after = on_ranks(3, work)[0]
    grown = {
        slot: np.concatenate([cells, before["b"][slot][5_000:]])
        for slot, cells in values["b"].items()
    }
    assert before["b"]["parameters"][5_000:].all()
    assert_same(after, values | {"b": grown, "new": before["new"]})


def test_tables_that_are_sharded_by_rows_and_columns(tmp_path):
    def work():
        first, second = Job(), Job(sharding=("column", "row", "row", "table"))
        values = first.fill()
        dcp.save(first.state(), checkpoint_id=tmp_path)
        load(second.state(), tmp_path, second.model)
        assert_same(second.values(), values)

    on_ranks(2, work)
