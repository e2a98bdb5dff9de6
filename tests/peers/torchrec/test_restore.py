"""Live collections on several real ranks, filled from checkpoints of other topologies."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.tensor import init_device_mesh
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.types import ShardingEnv, ShardingPlan

import reshard
from reshard.adapter.torchrec import load
from tests.peers.torch import tables as gpu
from tests.peers.torch.torchrec_job import Job, on_ranks, weights
from tests.peers.torchrec import tables
from tests.peers.torchrec.tables import SHAPES, make_values, save, summary, trained_summary
from tests.peers.torchrec.tpu_job import TpuJob
from tests.support.values import assert_same, read_values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DEMO = Path(reshard.__file__).parent / "cli/demo_checkpoint/ckpt-1000"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tpu") / "step_7"
    return path, save(path, 4)


def io_count(name):
    return int(re.search(rf"{name}: (\d+)", Path("/proc/self/io").read_text())[1])


def test_one_line_restores_a_whole_job_on_any_topology(saved):
    def restored(shapes=SHAPES, **job):
        model = TpuJob(shapes, rate=0.5, **job)
        report = load(model.state(), saved[0].parent, model.model)
        return model.values(), summary(model), report

    def work():
        reordered = dict(sorted(SHAPES.items()))
        return [restored(cores=4), restored(reordered), restored(auto_stack=False)]

    expected = trained_summary()
    for values, rest, report in [*on_ranks(3, work)[-1], *on_ranks(4, work)[1], restored()]:
        assert_same(values, saved[1])
        assert rest == expected
        assert report.tables == sorted(SHAPES)
        assert len(report.warnings) == 1, "only which step was taken"
    assert report.checked


def test_a_stateful_job_moves_between_gpus_and_a_tpu(tmp_path):
    class App:
        def __init__(self, job):
            self.job = job

        def state_dict(self):
            return self.job.model.state_dict()

        def load_state_dict(self, state):
            self.job.model.load_state_dict(state)

    values = save(tmp_path / "tpu", 2, gpu.SHAPES)

    def work():
        job = Job(half=("item",))
        state = job.state() | {"model": App(job)}
        report = load(state, tmp_path / "tpu", job.model)
        assert (report.warnings, report.checked) == ([], False)
        found = job.values(), job.model.module.dense.weight.tolist()
        trained = job.fill(seed=3)
        dcp.save(job.state(), checkpoint_id=tmp_path / "gpu")
        back = TpuJob(gpu.SHAPES, cores=4)
        state = back.state()
        del state["dense_optim"]
        load(state, tmp_path / "gpu", back.model)
        return *found, trained, back.values(), summary(back)["rates"]

    found, dense, trained, back, rates = on_ranks(3, work)[0]
    values["item"]["parameters"] = values["item"]["parameters"].astype(np.float16)
    assert_same(found, values)
    assert dense == trained_summary()["dense"]
    trained["item"]["parameters"] = trained["item"]["parameters"].astype(np.float32)
    assert_same(back, trained)
    assert rates == {0.25}


@pytest.mark.parametrize("dtensors", [False, True])
def test_a_sharded_sequence_collection_with_a_replicated_table(saved, tmp_path, dtensors):
    def work():
        configs = [
            torchrec.EmbeddingConfig(
                name=name, num_embeddings=SHAPES[name][0], embedding_dim=8, feature_names=[name]
            )
            for name in ("item", "zip")
        ]
        module, sharder = torch.nn.Module(), EmbeddingCollectionSharder()
        module.ec = torchrec.EmbeddingCollection(configs, device=torch.device("meta"))
        ways = {"item": sharding_plan.row_wise(), "zip": sharding_plan.data_parallel()}
        plan = sharding_plan.construct_module_sharding_plan(
            module.ec, ways, sharder=sharder, local_size=3, world_size=3, device_type="cpu"
        )
        env = ShardingEnv.from_process_group(torch.distributed.group.WORLD)
        env.output_dtensor, env.device_mesh = dtensors, init_device_mesh("cpu", (3,))
        model = DistributedModelParallel(
            module, env, torch.device("cpu"), ShardingPlan({"ec": plan}), [sharder], False
        )
        reshard.restore_tables(model, saved[0])
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)

    on_ranks(3, work)
    found = {f"ec.embeddings.{name}.weight": torch.empty(SHAPES[name]) for name in ("item", "zip")}
    dcp.load(found, checkpoint_id=tmp_path)
    for key, cells in found.items():
        np.testing.assert_array_equal(cells, saved[1][key.split(".")[2]]["parameters"])


def test_row_wise_adagrad_comes_with_the_whole_job(tmp_path):
    def moments(job):
        state = job.state()["optim"]["state"]["ebc.embedding_bags.user.weight"]
        return state["user.momentum1"].local_shards()[0].tensor

    def work():
        first, second, third = (Job("rowwise") for _ in range(3))
        values = first.fill()
        moments(first).copy_(torch.rand(len(moments(first))))
        dcp.save(first.state(), checkpoint_id=tmp_path / "in")
        assert load(second.state(), tmp_path / "in", second.model).warnings == []
        assert torch.equal(moments(second), moments(first))
        assert_same(second.values(), values)
        assert reshard.restore_tables(third.model, tmp_path / "in").warnings == []
        assert torch.equal(moments(third), moments(first))

    on_ranks(2, work)


def test_edits_and_a_changed_model(saved):
    shapes = {"account": (150, 5), "item": (300, 8), "new": (9, 8), "zip": (4, 8)}
    edits = {"rename": {"user": "account"}, "row_map": {"zip": np.array([69, 3, -1, 0])}}

    def work():
        job, zeros = TpuJob(shapes, cores=4), TpuJob(shapes, cores=4)
        before = job.values()
        report = reshard.restore_tables(job.collection, saved[0], **edits)
        reshard.restore_tables(zeros.collection, saved[0], init="zeros", **edits)
        return before, job.values(), zeros.values(), report

    before, after, zeros, report = on_ranks(3, work)[0]
    old = saved[1]
    assert_same({"user": after["account"]}, {"user": old["user"]})
    assert_same({"new": after["new"]}, {"new": before["new"]})
    for slot, cells in old["item"].items():
        np.testing.assert_array_equal(after["item"][slot], [*cells, *before["item"][slot][100:]])
        np.testing.assert_array_equal(zeros["item"][slot], np.pad(cells, ((0, 200), (0, 0))))
        np.testing.assert_array_equal(after["zip"][slot][[0, 1, 3]], old["zip"][slot][[69, 3, 0]])
    assert before["item"]["parameters"][100:].all()
    assert report.tables == ["account", "item", "zip"]
    assert any("'wide'" in warning for warning in report.warnings)


@pytest.mark.parametrize("fillers", [{}, {"init": "zeros"}])
def test_one_table_is_rolled_back_and_the_others_stay(saved, fillers):
    trained = {t: {s: cells * 3 for s, cells in slots.items()} for t, slots in saved[1].items()}

    def work():
        job = TpuJob(SHAPES, cores=4).fill(trained)
        reshard.restore_tables(job.collection, saved[0], only="item", **fillers)
        return job.values()

    assert_same(on_ranks(3, work)[0], trained | {"item": saved[1]["item"]})


def test_a_warm_start_from_tensorflow_writes_no_file():
    values = read_values(DEMO)
    shapes = {name: slots["parameters"].shape for name, slots in values.items()}

    def work():
        # A first run imports modules, whose bytecode Python may write.
        reshard.restore_tables(TpuJob(shapes).collection, DEMO)
        job, before = TpuJob(shapes), io_count("wchar")
        assert reshard.restore_tables(job.collection, DEMO).format == "tf"
        assert io_count("wchar") == before
        return job.values()

    assert_same(on_ranks(3, work)[0], values)
    configs = [
        torchrec.EmbeddingConfig(name=name, num_embeddings=rows, embedding_dim=width)
        for name, (rows, width) in shapes.items()
        if width == 8
    ]
    plain = torchrec.EmbeddingCollection(configs, device=torch.device("cpu"), need_indices=False)
    reshard.restore_tables(plain, DEMO)
    found = {
        name: {"parameters": t.weight.detach().numpy()} for name, t in plain.embeddings.items()
    }
    assert_same(found, weights({t: slots for t, slots in values.items() if shapes[t][1] == 8}))


def test_each_rank_reads_its_share_within_memory(tmp_path):
    shapes = {"a": (100_000, 32), "b": (60_000, 32), "c": (40_000, 32)}
    values = save(tmp_path / "in", 2, shapes)
    size = sum(cells.nbytes for slots in values.values() for cells in slots.values())

    def work():
        job = TpuJob(shapes, cores=1)
        reshard.restore_tables(TpuJob(shapes, cores=1).collection, tmp_path / "in")
        tracemalloc.start()
        before = io_count("rchar")
        reshard.restore_tables(job.collection, tmp_path / "in", memory="4MiB")
        used = io_count("rchar") - before, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_same(job.values(), values)
        return used

    for read, peak in on_ranks(4, work):
        assert size / 4 <= read < size / 4 * 1.1
        assert peak < 4 << 20


def test_tables_may_be_bfloat16_or_laid_out_by_column(saved):
    config = torchrec.EmbeddingBagConfig(name="item", num_embeddings=100, embedding_dim=8)
    expected = torch.from_numpy(saved[1]["item"]["parameters"]).to(torch.bfloat16)
    for cells in (torch.empty(100, 8), torch.empty(8, 100).T):
        collection = torchrec.EmbeddingBagCollection([config])
        collection.embedding_bags["item"].weight.data = cells.to(torch.bfloat16)
        reshard.restore_tables(collection, saved[0])
        assert torch.equal(collection.embedding_bags["item"].weight, expected)


def test_a_single_process_checks_what_it_reads(tmp_path):
    values = save(tmp_path, 2)
    cell = values["user"]["parameters"][7].tobytes()
    for file in tmp_path.glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(cell, bytes(len(cell))))
    with pytest.raises(reshard.DamagedError):
        reshard.restore_tables(TpuJob(SHAPES).collection, tmp_path)


def test_nothing_is_loaded_into_the_wrong_tensors(saved):
    job, other = TpuJob(SHAPES), TpuJob({"x": (8, 8)})
    before = job.values()
    copies = {"model": {key: tensor.clone() for key, tensor in job.model.state_dict().items()}}
    for state, model in [(copies, job.model), (job.state(), other.model)]:
        with pytest.raises(reshard.RefusedError, match="not the tensors of a collection"):
            load(state, saved[0], model)
    with pytest.raises(reshard.RefusedError, match="restore_tables"):
        load(job.state(), DEMO, job.model)
    with pytest.raises(reshard.RefusedError, match="no EmbeddingBagCollection"):
        reshard.restore_tables(torch.nn.Linear(2, 2), saved[0])
    assert_same(job.values(), before)


def test_collections_that_share_a_name_go_by_their_paths(tmp_path):
    def build():
        model = torch.nn.Module()
        for name in ("left", "right"):
            config = torchrec.EmbeddingBagConfig(name="t", num_embeddings=5, embedding_dim=4)
            model.add_module(name, torchrec.EmbeddingBagCollection([config]))
        return model

    first, second = build(), build()
    dcp.save({"model": first.state_dict()}, checkpoint_id=tmp_path)
    reshard.restore_tables(second, tmp_path)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_exported_layouts_serve_as_target_and_as_source(saved, tmp_path):
    job = {"cores": 4, "auto_stack": False, "stacks": {"zip": "mine", "wide": "mine"}}
    values = make_values(seed=2)

    def work():
        model = TpuJob(SHAPES, **job).fill(values)
        if torch.distributed.get_rank() == 0:
            reshard.export_layouts(model.model, tmp_path / "layouts.json")
        model.save(tmp_path / "unmarked", "none")

    on_ranks(3, work)
    reshard.convert(saved[0], tmp_path / "out", layouts=tmp_path / "layouts.json")
    assert_same(tables.load(tmp_path / "out", 3, **job)[0], saved[1])
    assert_same(
        read_values(tmp_path / "unmarked", source_layouts=tmp_path / "layouts.json"), values
    )
