"""TorchRec's SparseCore layout, without PyTorch. tests/peers/torchrec has the real collection."""

import pytest

import reshard
from tests.support.samples import sample
from tests.support.tf_job import Job
from tests.support.values import assert_same, load_npz, read_values

SHAPES = {"item": (100, 8), "user": (150, 5), "zip": (70, 8), "wide": (33, 12)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A real SparseCore checkpoint with Adagrad's slots, and its values."""
    prefix = tmp_path_factory.mktemp("sparsecore") / "ckpt"
    return prefix, Job(devices=3).save(prefix)


def test_tensorflow_restores_a_torchrec_checkpoint(tmp_path):
    source = sample("torchrec_sparsecore/stacked_adagrad")
    flags = {"devices": 3, "cores_per_device": 4, "batch_size": 16, "first_table": "item"}
    reshard.convert(source, tmp_path / "out", format="tf", **flags)
    assert_same(Job(3, 4, SHAPES).restore(tmp_path / "out"), load_npz(source / "expected.npz"))


@pytest.mark.parametrize("name", ["no_marker", "unstacked_bare_marker"])
def test_samples_without_stacked_configs_need_layouts(name, tmp_path):
    source = sample(f"torchrec_sparsecore/{name}")
    with pytest.raises(reshard.RefusedError, match="--source-layouts"):
        reshard.convert(source, tmp_path / "out", format="safetensors")
    stacks = dict.fromkeys(["item", "user", "zip"] if name == "no_marker" else [], "item_user_zip")
    lines = [
        f'tables {{ table_name: "{table}" stacked_table_name: "{stacks.get(table, table)}" '
        f"unsharded_shape: {list(shape)} }}"
        for table, shape in SHAPES.items()
    ]
    (tmp_path / "layouts").write_text("\n".join(['topology: "v6e-4"', *lines]))
    found = read_values(source, source_layouts=tmp_path / "layouts")
    assert_same(found, load_npz(source / "expected.npz"))


def test_the_fused_optimizer_takes_no_room(saved, tmp_path):
    prefix, values = saved
    report = reshard.convert(prefix, tmp_path / "out", format="dcp", to="v6e-2", verify=True)
    assert report.verification.ok
    assert_same(read_values(tmp_path / "out"), values)
    assert b"weight.accumulator" in (tmp_path / "out/.metadata").read_bytes()
    cell = values["user"]["accumulators"][5].tobytes()
    assert sum(file.read_bytes().count(cell) for file in (tmp_path / "out").iterdir()) == 1


def test_stacks_stream_to_and_from_an_object_store(saved, s3_bucket):
    first, second = f"{s3_bucket.url}/first", f"{s3_bucket.url}/second"
    reshard.convert(saved[0], first, format="dcp", to="v6e-2")
    assert reshard.convert(first, second, to="v5p-8", verify=True).verification.ok
    assert_same(read_values(second), saved[1])


@pytest.mark.parametrize("format", ["safetensors", "torch", "torchsnapshot", "dcp"])
def test_a_stack_with_a_slash_in_its_name_gives_each_table_a_key(saved, tmp_path, format):
    (prefix, values), paths = saved, (tmp_path / "stacked", tmp_path / "out")
    reshard.convert(prefix, paths[0], format="dcp", to="v6e-2", rename="user=a/b")
    assert reshard.convert(*paths, format=format, to="unsharded", verify=True).verification.ok
    assert_same(read_values(paths[1]), {t.replace("user", "a/b"): v for t, v in values.items()})
