"""A real collection writes, we convert, and a real collection loads with none of our code."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchrec.experimental.torch_tpu import SparseCoreLoadPlanner, SparseCoreSavePlanner

import reshard
from tests.peers.torch import tables as gpu
from tests.peers.torch.torchrec_job import Job, on_ranks, weights
from tests.peers.torchrec.tables import KEY, SHAPES, load, make_values, save, trained_summary
from tests.peers.torchrec.tpu_job import TpuJob
from tests.support.recipes import run_recipe
from tests.support.values import assert_same, read_values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
THREE_BY_FOUR = {"devices": 3, "cores_per_device": 4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tpu") / "saved"
    return path, save(path, 4)


def convert(*paths, **options):
    report = reshard.convert(*paths, verify=True, **options)
    assert report.verification.ok
    return report


def marker_of(path):
    return dcp.FileSystemReader(path).read_metadata().planner_data.get("sparsecore")


@pytest.mark.parametrize(
    "job",
    [
        {"optimizer": "adam", "mean": ("user",)},
        {"optimizer": "sgd", "auto_stack": False},
        {"sequence": 3},
        {"auto_stack": False, "stacks": {"zip": "mine", "wide": "mine", "item": "mine"}},
    ],
    ids=["adam", "unstacked", "sequences", "hand-made"],
)
def test_a_whole_job_moves_to_another_topology(tmp_path, job):
    values = save(tmp_path / "in", 4, **job)
    assert_same(read_values(tmp_path / "in"), values)
    convert(tmp_path / "in", tmp_path / "out", **THREE_BY_FOUR)
    assert reshard.verify(tmp_path / "in", tmp_path / "out").ok
    found, rest = load(tmp_path / "out", 3, cores=4, **job)
    assert_same(found, values)
    assert rest == trained_summary()
    save(tmp_path / "theirs", 3, cores=4, **job)
    assert marker_of(tmp_path / "out") == marker_of(tmp_path / "theirs")
    for name in ("out", "theirs"):
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    ours, theirs = (torch.load(tmp_path / f"{name}.pt") for name in ("out", "theirs"))
    assert nesting(ours) == nesting(theirs)


def nesting(state):
    return {key: nesting(value) for key, value in state.items()} if type(state) is dict else None


def test_torchrecs_own_planner_understands_our_marker(saved, tmp_path):
    convert(saved[0], tmp_path / "out", **THREE_BY_FOUR)
    job = TpuJob(SHAPES)
    planner = SparseCoreLoadPlanner(2, stacked_configs=job.collection.stacked_configs)
    # That planner reshards only the keys at the top of a state dict.
    state = {f"model.{key}": tensor for key, tensor in job.model.state_dict().items()}
    dcp.load(state, checkpoint_id=tmp_path / "out", planner=planner)
    assert_same(job.values(), saved[1])


def test_edits_rename_the_stack_and_its_optimizer_entries(saved, tmp_path):
    edits = {"drop": ["zip"], "rename": {"user": "account"}, "resize": {"item": 300}}
    report = convert(saved[0], tmp_path / "out", add={"new": "9x7"}, init="zeros", **edits)
    assert any("4 devices x 2 cores" in sentence for sentence in report.assumptions)
    shapes = {"account": (150, 5), "wide": (33, 12), "item": (300, 8), "new": (9, 7)}
    found, rest = load(tmp_path / "out", 4, shapes)
    old = saved[1]
    grown = {slot: np.pad(cells, ((0, 200), (0, 0))) for slot, cells in old["item"].items()}
    new = dict.fromkeys(grown, np.zeros((9, 7), np.float32))
    assert_same(found, {"account": old["user"], "wide": old["wide"], "item": grown, "new": new})
    assert rest == trained_summary()


def test_a_new_optimizer_gets_the_entries_that_the_job_asks_for(tmp_path):
    values = save(tmp_path / "in", 2, optimizer="sgd")
    convert(tmp_path / "in", tmp_path / "out", optimizer="adam")
    found, _ = load(tmp_path / "out", 2, optimizer="adam")
    assert_same(weights(found), values)
    assert not found["user"]["velocities"].any()


def test_a_widened_table_joins_the_stack_of_its_new_width(saved, tmp_path):
    report = convert(saved[0], tmp_path / "out", widen={"user": 16}, init="zeros", **THREE_BY_FOUR)
    assert any("order 'wide', 'user'" in sentence for sentence in report.assumptions)
    shapes = {"wide": SHAPES["wide"]} | SHAPES | {"user": (150, 16)}
    found, _ = load(tmp_path / "out", 3, shapes, cores=4)
    widened = {slot: np.pad(cells, ((0, 0), (0, 11))) for slot, cells in saved[1]["user"].items()}
    assert_same(found, saved[1] | {"user": widened})


def test_row_wise_adagrad_expands_to_a_full_accumulator(tmp_path):
    shapes = dict(sorted(gpu.SHAPES.items()))
    moments = {name: np.arange(rows, dtype="f4") + rows for name, (rows, _) in shapes.items()}

    def write():
        job = Job("rowwise", ("row", "row", "table", "table"))
        values, state = job.fill(), job.state()
        for key, tensors in state["optim"]["state"].items():
            name = key.split(".")[-2]
            for shard in tensors[f"{name}.momentum1"].local_shards():
                top = shard.metadata.shard_offsets[0]
                shard.tensor.copy_(torch.from_numpy(moments[name][top:][: len(shard.tensor)]))
        dcp.save(state, checkpoint_id=tmp_path / "in")
        dcp.save(Job("rowwise").state(), checkpoint_id=tmp_path / "by-column")
        return values

    def read():
        job, live = Job(), TpuJob(shapes)
        dcp.load(job.state(), checkpoint_id=tmp_path / "plain")
        reshard.restore_tables(live.collection, tmp_path / "in", expand_rowwise=True)
        return job.values(), live.values()

    values = on_ranks(2, write)[0]
    for name, (_, width) in shapes.items():
        values[name]["accumulators"] = moments[name][:, None].repeat(width, axis=1)
    convert(tmp_path / "in", tmp_path / "tpu", expand_rowwise=True, **THREE_BY_FOUR)
    convert(tmp_path / "in", tmp_path / "plain", expand_rowwise=True)
    for found in (load(tmp_path / "tpu", 3, shapes, False, cores=4)[0], *on_ranks(3, read)[0]):
        assert_same(found, values)
    shutil.copytree(tmp_path / "in", tmp_path / "runs/gpu")
    run_recipe("Carry row-wise Adagrad to SparseCore", tmp_path)
    assert_same(read_values(tmp_path / "runs/expanded"), values)
    with pytest.raises(reshard.RefusedError, match="column"):
        reshard.convert(tmp_path / "by-column", tmp_path / "out", expand_rowwise=True)


def test_into_like_and_layouts_are_exact(saved, tmp_path):
    shapes = dict(reversed(SHAPES.items()))
    job = {"cores": 4, "mean": ("zip",)}
    save(tmp_path / "job", 3, shapes, seed=1, rate=0.125, **job)
    (layouts := tmp_path / "layouts.pbtxt").write_text(
        "devices: 3 cores_per_device: 4\n"
        'tables { table_name: "wide" unsharded_shape: [33, 12] }\n'
        'tables { table_name: "item" stacked_table_name: "item_user" unsharded_shape: [100, 8] }\n'
        'tables { table_name: "user" stacked_table_name: "item_user" unsharded_shape: [150, 5] }\n'
        'tables { table_name: "zip" unsharded_shape: [70, 8] }\n'
    )
    ways = {"into": tmp_path / "job", "like": tmp_path / "job", "layouts": layouts}
    for way, target in ways.items():
        report = convert(saved[0], tmp_path / way, **{way: target})
        assert not any("predicted" in warning for warning in report.warnings)
        found, rest = load(tmp_path / way, 3, shapes, **job)
        assert_same(found, saved[1])
        assert rest["rates"] == {0.125 if way == "into" else 0.25}
    assert marker_of(tmp_path / "into") == marker_of(tmp_path / "job")


def test_a_short_layouts_file_gives_the_order_as_typed(saved, tmp_path):
    lines = [
        f'tables {{ table_name: "{name}" unsharded_shape: {list(shape)} '
        f'stacked_table_name: "{"wide" if name == "wide" else "item_user_zip"}" }}'
        for name, shape in SHAPES.items()
    ]
    (tmp_path / "layouts").write_text("\n".join(["devices: 3 cores_per_device: 2", *lines]))
    convert(saved[0], tmp_path / "out", layouts=tmp_path / "layouts")
    assert_same(load(tmp_path / "out", 3)[0], saved[1])


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_from_a_tpu_to_gpus_and_back(tmp_path, optimizer):
    shapes = dict(sorted(gpu.SHAPES.items()))
    values = save(tmp_path / "tpu", 3, shapes, optimizer=optimizer)
    convert(tmp_path / "tpu", tmp_path / "plain", to="unsharded")
    assert reshard.verify(tmp_path / "tpu", tmp_path / "plain").ok
    assert marker_of(tmp_path / "plain") is None

    def on_gpus():
        job = Job(optimizer)
        dcp.load(job.state(), checkpoint_id=tmp_path / "plain")
        found = job.values(), job.model.module.dense.weight.tolist()
        job.fill(seed=5)
        dcp.save(job.state(), checkpoint_id=tmp_path / "gpu")
        return *found, job.values()

    found, dense, trained = on_ranks(2, on_gpus)[0]
    assert_same(found, values)
    assert dense == trained_summary()["dense"]
    report = convert(tmp_path / "gpu", tmp_path / "back", to="v5p-8")
    assert any("set_learning_rate" in warning for warning in report.warnings)
    found, rest = load(tmp_path / "back", 4, shapes, dense=False, cores=4, optimizer=optimizer)
    assert_same(found, trained)
    assert rest["rates"] == {np.float32(0.01)}


def test_tables_come_from_and_go_to_another_format(saved, tmp_path):
    convert(saved[0], tmp_path / "tables.safetensors", format="safetensors")
    convert(tmp_path / "tables.safetensors", tmp_path / "tf", format="tf", to="v6e-4")
    assert_same(read_values(tmp_path / "tf"), saved[1])
    flags = {"format": "dcp", "key": KEY, "stack": ["zip,user,item"], **THREE_BY_FOUR}
    convert(tmp_path / "tf", tmp_path / "out", **flags)
    assert_same(load(tmp_path / "out", 3, dense=False, cores=4)[0], saved[1])
    convert(tmp_path / "tf", tmp_path / "plain", format="dcp")
    assert marker_of(tmp_path / "plain") is None


def test_two_collections_with_one_stack_name_stay_apart(cli, tmp_path):
    shapes = {"ebc": {"user": (20, 8)}, "other": {"user": (30, 8)}}
    values = {name: make_values(tables, seed=name) for name, tables in shapes.items()}

    def build(cores):
        jobs = {name: TpuJob(tables, cores) for name, tables in shapes.items()}
        return jobs, {name: job.collection.state_dict() for name, job in jobs.items()}

    def write():
        jobs, state = build(2)
        for name, job in jobs.items():
            job.fill(values[name])
        planner = SparseCoreSavePlanner(2, jobs["ebc"].collection.stacked_configs)
        dcp.save(state, checkpoint_id=tmp_path / "in", planner=planner)

    def read():
        jobs, state = build(4)
        dcp.load(state, checkpoint_id=tmp_path / "out")
        return {name: job.values() for name, job in jobs.items()}

    on_ranks(2, write)
    status, _, error = cli("convert", tmp_path / "in", tmp_path / "out", "--to", "v5p-8")
    assert (status, "several collections" in error) == (2, True)
    lines = [
        f'tables {{ table_name: "user" unsharded_shape: {list(tables["user"])} embedding: "{n}" }}'
        for n, tables in shapes.items()
    ]
    (tmp_path / "layouts").write_text("\n".join(["devices: 2 cores_per_device: 2", *lines]))
    given = {"source_layouts": tmp_path / "layouts", **THREE_BY_FOUR}
    with pytest.raises(reshard.RefusedError, match="without --embedding"):
        reshard.convert(tmp_path / "in", tmp_path / "out", embedding="ebc", **given)
    convert(tmp_path / "in", tmp_path / "out", **given)
    for name, found in on_ranks(3, read)[0].items():
        assert_same(found, values[name])
    assert_same({"user": read_values(tmp_path / "out")["other:user"]}, values["other"])
    convert(tmp_path / "out", tmp_path / "half", embedding="ebc", to="unsharded")
    state = {"ebc.embedding_bags.user.weight": torch.empty(20, 8)}
    dcp.load(state, checkpoint_id=tmp_path / "half")
    np.testing.assert_array_equal(*state.values(), values["ebc"]["user"]["parameters"])
    assert_same(read_values(tmp_path / "half"), read_values(tmp_path / "out"))


def test_an_ordinary_collection_beside_one_on_sparsecore_stays_plain(tmp_path):
    values, small = make_values(), torch.arange(128.0).reshape(16, 8)

    def write():
        job = TpuJob(SHAPES).fill(values)
        job.save(tmp_path / "in", state=job.state() | {"cpu.embedding_bags.small.weight": small})

    on_ranks(2, write)
    assert_same(read_values(tmp_path / "in"), values | {"small": {"parameters": small.numpy()}})
    convert(tmp_path / "in", tmp_path / "out", **THREE_BY_FOUR)
    assert_same(load(tmp_path / "out", 3, cores=4)[0], values)
    state = {"cpu.embedding_bags.small.weight": torch.empty(16, 8)}
    dcp.load(state, checkpoint_id=tmp_path / "out")
    assert torch.equal(state["cpu.embedding_bags.small.weight"], small)


def test_what_no_job_could_load_is_refused(saved, tmp_path):
    for flags, advice in [
        ({"optimizer": "ftrl"}, "--optimizer adagrad"),
        ({"rename": {"wide": "a.b"}}, "--rename"),
        ({"key": "model.{table}"}, "embedding_bags"),
    ]:
        with pytest.raises(reshard.RefusedError, match=advice):
            reshard.convert(saved[0], tmp_path / "out", to="v6e-2", **flags)


def test_a_damaged_slot_is_noticed(saved, tmp_path):
    copy = shutil.copytree(saved[0], tmp_path / "in")
    cell = saved[1]["user"]["accumulators"][7, :5].tobytes()
    for file in copy.glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(cell, bytes(len(cell))))
    with pytest.raises(reshard.DamagedError):
        reshard.convert(copy, tmp_path / "out", to="v6e-2")
    assert not (tmp_path / "out").exists()


def test_saved_param_groups_are_said_to_name_the_old_stacks(tmp_path):
    old, new = TpuJob(SHAPES).fill(values := make_values()), TpuJob(SHAPES, auto_stack=False)
    (optimizer := old.collection.fused_optimizer).save_param_groups(True)
    old.save(tmp_path / "in", state=old.state() | {"optim": optimizer.state_dict()})
    same = convert(tmp_path / "in", tmp_path / "same", to="v6e-2")
    assert "param_groups" not in "".join(same.warnings)
    report = convert(tmp_path / "in", tmp_path / "out", no_stacking=True)
    assert "save_param_groups(False)" in "".join(report.warnings)
    (optimizer := new.collection.fused_optimizer).save_param_groups(True)
    dcp.load(state := {"optim": optimizer.state_dict()}, checkpoint_id=tmp_path / "out")
    with pytest.raises(ValueError, match="not found"):
        optimizer.load_state_dict(state["optim"])
    optimizer.save_param_groups(False)
    dcp.load(state := new.state(), checkpoint_id=tmp_path / "out")
    optimizer.load_state_dict(state["optim"])
    assert_same(new.values(), values)


def test_verify_compares_the_learning_rates(saved, tmp_path):
    save(tmp_path / "same", 3, cores=4)
    assert reshard.verify(saved[0], tmp_path / "same").ok
    save(tmp_path / "faster", 3, cores=4, rate=0.5)
    report = reshard.verify(saved[0], tmp_path / "faster")
    assert not report.ok
    assert all("learning_rates" in difference.tensor for difference in report.differences)


@pytest.mark.parametrize("stack", ["item,user,zip", "zip,user,item"])
def test_stacks_with_different_learning_rates_are_merged(tmp_path, stack):
    rates = {"item": 0.125, "user": 0.25, "zip": 0.5}

    def work():
        job = TpuJob(SHAPES, auto_stack=False).fill(make_values(SHAPES, "adagrad", 0))
        for name, rate in rates.items():
            job.collection.learning_rates[name].detach().fill_(rate)
        job.save(tmp_path / "in")

    on_ranks(2, work)
    report = convert(tmp_path / "in", tmp_path / "out", stack=[stack], to="v6e-2")
    assert "learning-rates-differ" in [remark.code for remark in report.remarks]
    first, *others = stack.split(",")
    (uncompared,) = (each for each in report.verification.remarks if "rates" in each.message)
    assert sorted(key.rpartition(".")[2] for key in uncompared.tensors) == sorted(others)
    dcp_to_torch_save(tmp_path / "out", tmp_path / "out.pt")
    stored = torch.load(tmp_path / "out.pt", weights_only=False)["model"]
    (key,) = (key for key in stored if "learning_rates" in key and "zip" in key)
    assert stored[key] == rates[first]


@pytest.mark.parametrize("to", ["unsharded", "v6e-1"])
def test_bags_and_sequences_are_exported_together(saved, tmp_path, to):
    keys = [KEY, "wide=model.ec.embeddings.{table}.weight"]
    convert(saved[0], plain := tmp_path / "plain", format="npy")
    convert(plain, tmp_path / "out", format="dcp", to=to, key=keys)
    bags = {name: shape for name, shape in SHAPES.items() if name != "wide"}
    model = torch.nn.Module()
    if to == "unsharded":
        configs = [torchrec.EmbeddingBagConfig(*shape, name) for name, shape in bags.items()]
        model.ebc = torchrec.EmbeddingBagCollection(configs)
        model.ec = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(*SHAPES["wide"], "wide")])
    else:
        jobs = TpuJob(dict(sorted(bags.items()))), TpuJob({"wide": SHAPES["wide"]}, sequence=3)
        model.ebc, model.ec = (job.collection for job in jobs)
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "out", no_dist=True)
    if to == "unsharded":
        found = {k.split(".")[2]: {"parameters": t.numpy()} for k, t in model.state_dict().items()}
        assert_same(found, weights(saved[1]))
    else:
        assert_same(jobs[0].values() | jobs[1].values(), saved[1])
