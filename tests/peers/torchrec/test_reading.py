"""SparseCore's rows are never taken for plain ones, whatever the job saved and left out."""

import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec.experimental.torch_tpu import SparseCoreSavePlanner

import reshard
from tests.peers.torch.torchrec_job import on_ranks
from tests.peers.torchrec.tables import SHAPES, load, make_values
from tests.peers.torchrec.tpu_job import TpuJob
from tests.support.values import assert_same, read_values

VALUES = make_values()
STACK = "model.ebc.embedding_bags.item_user_zip.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One job of 3 devices x 4 cores, saved in every way."""
    folder = tmp_path_factory.mktemp("ways")

    def work():
        job = TpuJob(SHAPES, cores=4).fill(VALUES)
        state, configs = job.state(), job.collection.stacked_configs
        tables = {"model": {k: v for k, v in state["model"].items() if "embedding_bags" in k}}
        for marker in ("full", "bare", "none"):
            job.save(folder / marker, marker)
            job.save(folder / f"weights-{marker}", marker, tables)
        job.save(folder / "fused-none", "none", tables | {"optim": state["optim"]})
        job.save(folder / "own-keys", "bare", {"tables": job.collection.table_weights})
        job.save(folder / "per-rank", use_collectives=False)
        for name, planner in {
            "default-bare": SparseCoreSavePlanner(),
            "default-full": SparseCoreSavePlanner(stacked_configs=configs),
        }.items():
            dcp.save(state, checkpoint_id=folder / name, planner=planner)
        state["optim"] = {
            "state": {
                key: {name: slot * 0 for name, slot in slots.items()}
                for key, slots in state["optim"]["state"].items()
            }
        }
        job.save(folder / "stale", state=state)

    on_ranks(3, work)
    return folder


def fill_in(message):
    """Follows the advice: the printed file, with a line for each table."""
    lines = []
    for line in message.splitlines():
        if stack := re.search(r'stacked_table_name: "(\w+)"', line):
            lines += [
                line.replace("NAME", name).replace("ROWS, WIDTH", f"{rows}, {width}")
                for name, (rows, width) in SHAPES.items()
                if name in stack[1].split("_")
            ]
        elif re.match(r"\s+(devices|#)", line):
            lines.append(line)
        elif line.strip().startswith("cores_per_device"):
            lines.append("cores_per_device: 4")
    return "\n".join(lines)


@pytest.mark.parametrize(
    "way", ["bare", "none", "weights-bare", "fused-none", "default-bare", "default-full"]
)
def test_where_the_marker_is_not_enough_a_file_is_asked_for(saved, tmp_path, way):
    with pytest.raises(reshard.RefusedError, match="--source-layouts") as refusal:
        reshard.convert(saved / way, tmp_path / "out", format="safetensors")
    assert "devices: 3" in str(refusal.value)
    (tmp_path / "layouts").write_text(fill_in(str(refusal.value)))
    found = read_values(saved / way, source_layouts=tmp_path / "layouts")
    slots = ["parameters"] if way.startswith("weights") else VALUES["user"]
    assert_same(found, {table: {slot: VALUES[table][slot] for slot in slots} for table in VALUES})


def test_a_described_checkpoint_comes_out_with_a_marker(saved, cli, tmp_path):
    (layouts := tmp_path / "layouts").write_text(fill_in(cli("verify", *[saved / "none"] * 2)[2]))
    flags = ["--source-layouts", layouts]
    assert cli("convert", saved / "none", tmp_path / "out", "--to", "v6e-4", *flags)[0] == 0
    assert cli("verify", saved / "none", tmp_path / "out", *flags)[0] == 0
    assert_same(read_values(tmp_path / "out"), VALUES)
    assert_same(load(tmp_path / "out", 4)[0], VALUES)
    # The same shapes would fit 6 devices of 2 cores, but three ranks saved them.
    layouts.write_text(layouts.read_text().replace("ces: 3", "ces: 6").replace("ce: 4", "ce: 2"))
    with pytest.raises(reshard.RefusedError, match="from 3 devices"):
        read_values(saved / "none", source_layouts=layouts)


@pytest.mark.parametrize(
    ("way", "key"),
    [
        ("full", STACK),
        ("none", STACK),
        ("none", "model.ebc.accumulators.wide"),
        ("full", "optim.state.wide.weight.wide.weight.accumulator"),
        ("own-keys", "tables.wide"),
    ],
)
def test_table_cannot_take_a_stack(saved, way, key):
    with pytest.raises(reshard.RefusedError, match="not in id order"):
        read_values(saved / way, table={"t": key})


def test_a_file_corrects_a_default_core_count_that_the_shapes_cannot_show(tmp_path):
    shapes = {"t": (128, 8)}
    values = make_values(shapes)

    def work():
        job = TpuJob(shapes, cores=4).fill(values)
        planner = SparseCoreSavePlanner(stacked_configs=job.collection.stacked_configs)
        dcp.save(job.state(), checkpoint_id=tmp_path / "in", planner=planner)

    on_ranks(2, work)
    (tmp_path / "layouts").write_text(
        'devices: 2 cores_per_device: 4 tables { table_name: "t" unsharded_shape: [128, 8] }'
    )
    assert_same(read_values(tmp_path / "in", source_layouts=tmp_path / "layouts"), values)


def test_weights_alone_are_read_by_the_marker(saved):
    expected = {table: {"parameters": slots["parameters"]} for table, slots in VALUES.items()}
    assert_same(read_values(saved / "weights-full"), expected)


def test_each_rank_may_save_by_itself(saved, tmp_path):
    assert_same(read_values(saved / "per-rank"), VALUES)
    assert reshard.convert(
        saved / "per-rank", tmp_path / "out", to="v6e-2", verify=True
    ).verification.ok
    assert_same(load(tmp_path / "out", 2)[0], VALUES)


def test_a_stale_optimizer_does_not_replace_the_slots(saved, tmp_path):
    report = reshard.convert(saved / "stale", tmp_path / "out", to="v6e-2")
    assert any("fused optimizer" in warning for warning in report.warnings)
    assert_same(load(tmp_path / "out", 2)[0], VALUES)


def _marked(metadata):
    return metadata.planner_data["sparsecore"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("row_order", lambda m: m.planner_data.update(row_order={"user": "hashed"})),
        ("planner_data", lambda m: setattr(m, "planner_data", [1])),
        ("permutation", lambda m: setattr(m, "permutation", [1])),
        ("version 2.0.0", lambda m: setattr(m, "version", "2.0.0")),
        ("sharding", lambda m: _marked(m).update(sharding="DIV")),
        ("tiling", lambda m: _marked(m)["stacked_configs"]["wide"].update(tiling=8)),
        ("hot", lambda m: _marked(m)["stacked_configs"]["wide"]["tables"][0].update(hot=[1])),
        ("stride", lambda m: setattr(m.state_dict_metadata[STACK].chunks[0], "stride", 2)),
    ],
)
def test_unknown_metadata_is_refused_by_name(saved, tmp_path, name, change):
    file = shutil.copytree(saved / "full", tmp_path / "in") / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    change(metadata)
    file.write_bytes(pickle.dumps(metadata))
    for flags in ({}, {"embedding": "model.ebc"}):
        with pytest.raises(reshard.RefusedError, match=name):
            reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-2", **flags)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_planner_does_not_make_an_unpadded_table_a_stack(tmp_path):
    cells = torch.arange(35.0).reshape(7, 5)
    state = {"embedding_bags.t.weight": cells}
    dcp.save(state, checkpoint_id=tmp_path, planner=SparseCoreSavePlanner())
    assert_same(read_values(tmp_path), {"t": {"parameters": cells.numpy()}})
