"""Jobs in which each rank saves a file of its own. A part never passes for the whole."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torchsnapshot import Snapshot, StateDict

import reshard
from tests.peers.torch.torchrec_job import Job, on_ranks, weights
from tests.support.values import assert_same, read_values

ROWS, COLUMNS = torch.arange(37 * 8.0).reshape(37, 8), -torch.arange(5 * 9.0).reshape(5, 9)
TABLES = {"rows": "rows.weight", "columns": "columns.weight"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """What three ranks saved in several ways, and the values of their TorchRec tables."""
    folder = tmp_path_factory.mktemp("ranks")
    for name in ("whole", "steps", "dtensor"):
        (folder / name).mkdir()

    def work():
        torch.manual_seed(0)
        job, rank, mesh = Job(), dist.get_rank(), init_device_mesh("cpu", (3,))
        for step in (1, 2):
            values = job.fill(step)
            torch.save(job.model.state_dict(), folder / f"steps/step{step}_rank{rank:02}.pt")
        torch.save(job.state(), folder / f"whole/rank{rank}.pt")
        state = {
            "rows.weight": distribute_tensor(ROWS, mesh, [Shard(0)]),
            "columns.weight": distribute_tensor(COLUMNS, mesh, [Shard(1)]),
            "bias": distribute_tensor(torch.arange(7), mesh, [Shard(0)]),
            "scale": torch.tensor(0.5),
        }
        torch.save(state, folder / f"dtensor/{rank}.pt")
        dcp.save(state, checkpoint_id=folder / "dcp")
        writer = dcp.HuggingFaceStorageWriter(str(folder / "hf"), save_distributed=True)
        dcp.save(state, storage_writer=writer)
        nearly = torch.zeros(90_000, 4)
        nearly[20_000, 0] = rank
        Snapshot.take(str(folder / "replicas"), {"a": StateDict({"embeddings.t.weight": nearly})})
        return values

    return folder, on_ranks(3, work)[0]


def test_torchrecs_rank_files_are_joined(saved):
    folder, values = saved
    for path in ("whole", "whole/rank1.pt"):
        assert_same(read_values(folder / path), values)
    for path in ("steps", "steps/step2_rank02.pt"):
        assert_same(read_values(folder / path), weights(values))


def test_the_joined_file_loads_at_another_size(saved, tmp_path):
    folder, values = saved
    assert reshard.convert(folder / "steps", tmp_path / "out.pt", verify=True).verification.ok

    def work():
        (job := Job()).model.load_state_dict(torch.load(tmp_path / "out.pt"))
        return weights(job.values())

    assert_same(on_ranks(2, work)[0], weights(values))


def test_a_ranks_file_needs_the_others(saved, cli, tmp_path):
    folder, values = saved
    for rank, name in enumerate("abc"):
        shutil.copy(folder / f"whole/rank{rank}.pt", tmp_path / f"{name}.pt")
    status, _, error = cli("inspect", tmp_path / "a.pt")
    assert (status, "rank 0 of 3" in error, "rank0.pt" in error) == (2, True, True)
    for rank, name in enumerate("abc"):
        (tmp_path / f"{name}.pt").rename(tmp_path / f"rank{rank}.pt")
    assert_same(read_values(tmp_path), values)
    (tmp_path / "rank2.pt").unlink()
    status, _, error = cli("inspect", tmp_path)
    assert (status, "rank2.pt is missing" in error) == (3, True)


def test_a_dtensor_is_refused_by_name_and_dcp_is_the_way_out(saved):
    with pytest.raises(reshard.RefusedError, match=r"DTensor.*dcp\.save"):
        reshard.open(saved[0] / "dtensor/0.pt", table=TABLES)
    assert_same(read_values(saved[0] / "dcp", table=TABLES), whole())


def whole():
    return {"rows": {"parameters": ROWS.numpy()}, "columns": {"parameters": COLUMNS.numpy()}}


def test_the_ranks_safetensors_are_read_as_a_set(saved, tmp_path):
    folder = saved[0] / "hf"
    for path in (folder, *folder.glob("*.safetensors")):
        assert_same(read_values(path, table=TABLES), whole())
    out = tmp_path / "out.safetensors"
    with pytest.raises(reshard.RefusedError, match=r"--table NAME=columns\.weight"):
        reshard.convert(folder, out, table="rows=rows.weight")
    report = reshard.convert(folder, out, table="c=columns.weight", verify=True)
    assert (report.verification.ok, "3 ranks" in report.warnings[0]) == (True, True)
    expected = {"rows.weight": ROWS, "columns.weight": COLUMNS}
    expected |= {"bias": torch.arange(7), "scale": torch.tensor(0.5)}
    torch.testing.assert_close(load_file(out), expected)


@pytest.mark.parametrize(
    ("ranks", "name", "status"),
    [([0], None, 2), ([1], None, 3), ([0, 2], None, 3), ([1], "model.safetensors", 2)],
)
def test_some_of_the_ranks_safetensors_are_refused(saved, cli, tmp_path, ranks, name, status):
    files = sorted((saved[0] / "hf").glob("*.safetensors"))
    for rank in ranks:
        shutil.copy(files[rank], tmp_path / (name or files[rank].name))
    assert cli("inspect", tmp_path)[0] == status


def test_replicas_that_differ_in_one_row_are_no_copies(saved, tmp_path):
    for flags in ({}, {"embedding": "a"}, {"table": "t=a/embeddings.t.weight"}):
        with pytest.raises(reshard.RefusedError, match="Each rank has a different"):
            reshard.convert(saved[0] / "replicas", tmp_path / "out.pt", format="torch", **flags)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_the_number_of_a_rank_is_no_step(cli, tmp_path, suffix):
    for rank, rows in enumerate(ROWS.chunk(2)):
        save = torch.save if suffix == ".pt" else save_file
        save({"embeddings.t.weight": rows.clone()}, tmp_path / f"model_rank{rank}{suffix}")
    status, _, error = cli("inspect", tmp_path)
    assert (status, "each rank or shard" in error) == (2, True)
    assert "if the job split them" in reshard.verify(tmp_path / f"model_rank0{suffix}").warnings[0]


@pytest.mark.parametrize("name", ["in.pt", "in.safetensors", "snapshot"])
def test_sparsecores_stacks_are_no_plain_tables(cli, tmp_path, name):
    state = {
        "ebc.embedding_bags.item_user.weight": ROWS,
        "ebc.learning_rates.item_user": torch.ones(()),
    }
    path, root = tmp_path / name, "model/" * (name == "snapshot")
    if root:
        Snapshot.take(str(path), {"model": StateDict(state)})
    else:
        (torch.save if name == "in.pt" else save_file)(state, path)
    for flags in ([], ["--embedding", f"{root}ebc"], ["--table", f"t={root}{next(iter(state))}"]):
        status, _, error = cli("convert", path, tmp_path / "out", "--format=dcp", *flags)
        assert (status, "SparseCoreSavePlanner" in error) == (2, True), error


def test_the_first_ranks_file_under_another_name_gets_a_warning(saved, tmp_path):
    shutil.copy(min((saved[0] / "hf").glob("*.safetensors")), tmp_path / "model.safetensors")
    assert "only the first rows" in reshard.verify(tmp_path).warnings[0]


def test_state_that_one_file_cannot_hold_goes_to_another_format(saved, tmp_path):
    folder, values = saved
    flags = {"keep": "model.ebc.embedding_bags.user.weight"}
    with pytest.raises(reshard.RefusedError, match=r"One file cannot hold.*--format safetensors"):
        reshard.convert(folder / "whole", tmp_path / "out.pt", **flags)
    reshard.convert(folder / "whole", tmp_path / "out", format="safetensors", **flags)
    table = load_file(tmp_path / "out/model.safetensors")["model.ebc.embedding_bags.item.weight"]
    assert torch.equal(table, torch.from_numpy(values["item"]["parameters"]))
