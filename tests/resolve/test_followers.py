"""A tensor of any rank moves along its axis of ids, as if NumPy had indexed it."""

import itertools

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import reshard

DTYPES = ["float32", "float16", "float64", "int64", "int32", "uint8"]


def save_tf(path, tensors, rng):
    """Slices each tensor along a random axis, as a partitioned variable is."""
    names, specs, parts = [], [], []
    for key, value in tensors.items():
        axis = rng.integers(value.ndim)
        cuts = sorted({0, rng.integers(value.shape[axis]), value.shape[axis]})
        for start, stop in itertools.pairwise(cuts):
            box = [f"{start},{stop - start}" if a == axis else "-" for a in range(value.ndim)]
            names.append(key)
            specs.append(f"{' '.join(map(str, value.shape))} {':'.join(box)}")
            parts.append(value.take(range(start, stop), axis))
    tf.raw_ops.SaveV2(prefix=str(path), tensor_names=names, shape_and_slices=specs, tensors=parts)


def load_tf(path):
    reader = tf.train.load_checkpoint(str(path))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


CONTAINERS = {
    "ckpt": (save_tf, load_tf),
    "m.safetensors": (
        lambda path, tensors, rng: safetensors.numpy.save_file(tensors, path),
        safetensors.numpy.load_file,
    ),
}


def followed(value, axis, row_map):
    moved = value.take(np.maximum(row_map, 0), axis)
    np.moveaxis(moved, axis, 0)[row_map < 0] = 0
    return moved


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("seed", range(12))
def test_followers_of_every_rank_and_axis(tmp_path, name, seed):
    rng, (save, load) = np.random.default_rng(seed), CONTAINERS[name]
    rows = int(rng.integers(20, 3000))
    tensors, axes = {"emb": rng.random((rows, 3), np.float32)}, {}
    for rank in range(1, 5):
        for axis in range(rank):
            shape = [rows if a == axis else int(rng.integers(1, 5)) for a in range(rank)]
            key = f"t{rank}{axis}"
            tensors[key], axes[key] = rng.uniform(1, 250, shape).astype(rng.choice(DTYPES)), axis
    source, result = tmp_path / f"a-{name}", tmp_path / f"b-{name}"
    save(source, tensors, rng)
    new_rows = int(rng.integers(10, 2 * rows))
    if seed % 2:
        row_map = rng.integers(-1, rows, new_rows)
        edit = {"row_map": {"w": row_map}}
    else:
        row_map = np.where(np.arange(new_rows) < rows, np.arange(new_rows), -1)
        edit = {"resize": {"w": new_rows}}
    flags = {"table": "w=emb", "follow": {"w": list(axes)}, "init": "zeros", **edit}
    report = reshard.convert(source, result, to="unsharded", verify=True, memory="256KiB", **flags)
    assert report.verification.ok and reshard.verify(source, result, **flags).ok
    assert "may-follow" not in {remark.code for remark in report.remarks}
    stored = load(result)
    assert stored.keys() == tensors.keys()
    for key, axis in {**axes, "emb": 0}.items():
        assert stored[key].dtype == tensors[key].dtype
        np.testing.assert_array_equal(stored[key], followed(tensors[key], axis, row_map), key)


@pytest.fixture
def model(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"emb": (10, 4), "bias": (10,), "head": (6, 10), "pairs": (10, 10), "logits": (9,)}
    tensors = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors", tmp_path / "b.safetensors", tensors


ORDER = np.array([9, 8, 7, 6, 5, 4, 3, 2, 1, 0])
REVERSED = {"table": "w=emb", "row_map": {"w": ORDER}}


def test_each_tensor_that_may_go_by_the_ids_is_named_and_the_advice_works(model):
    source, result, tensors = model
    report = reshard.convert(source, result, dry_run=True, **REVERSED)
    named = [
        key for remark in report.remarks if remark.level == "warning" for key in remark.tensors
    ]
    assert sorted(named) == ["bias", "head", "logits", "pairs"]
    follow = ["w=bias", "w=head", "w=pairs:-1"]
    reshard.convert(source, result, follow=follow, keep="logits", strict=True, **REVERSED)
    stored = safetensors.numpy.load_file(result)
    np.testing.assert_array_equal(stored["pairs"], tensors["pairs"][:, ORDER])
    np.testing.assert_array_equal(stored["logits"], tensors["logits"])


def test_a_change_of_layout_says_nothing_of_them(model, tmp_path):
    report = reshard.convert(model[0], tmp_path / "c", table="w=emb", format="tf", to="v6e-4")
    assert "may-follow" not in {remark.code for remark in report.remarks}


def test_a_width_that_equals_the_rows_gives_one_short_warning(tmp_path):
    tensors = {f"layer{n}.weight": np.ones((16, 16), np.float32) for n in range(200)}
    tensors |= {f"emb{n}": np.ones((16, 4), np.float32) for n in range(5)}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    tables = {f"t{n}": f"emb{n}" for n in range(5)}
    report = reshard.convert(
        tmp_path / "a.safetensors",
        tmp_path / "b.safetensors",
        table=tables,
        resize=dict.fromkeys(tables, 20),
    )
    (warning,) = [remark for remark in report.remarks if remark.level == "warning"]
    assert len(warning.tensors) == 200 and len(warning.message) < 600


def test_verify_finds_a_follower_that_did_not_move(model):
    source, result, _ = model
    reshard.convert(source, result, **REVERSED)
    (difference,) = reshard.verify(source, result, follow="w=head", **REVERSED).differences
    assert (difference.tensor, difference.table, difference.row) == ("head", "w", 0)


@pytest.mark.parametrize(
    ("follow", "cause"),
    [
        ("w=pairs", "several axes fit"),
        ("w=head:0", "axis 0 does not have"),
        ("w=logits", "no axis of it"),
        ("w=bais", "Did you mean 'bias'"),
        ("v=bias", "no table 'v'"),
    ],
)
def test_a_wrong_follow_is_refused(model, follow, cause):
    with pytest.raises(reshard.RefusedError, match=cause):
        reshard.convert(*model[:2], follow=follow, **REVERSED)


def test_a_follower_with_no_place_in_the_result_is_refused(model, tmp_path):
    with pytest.raises(reshard.RefusedError) as refusal:
        reshard.convert(model[0], tmp_path / "c", format="npy", follow="w=bias", **REVERSED)
    assert refusal.value.code == "follower-has-no-place"


def test_a_follower_goes_into_the_host_with_its_table(model, tmp_path):
    source, result, tensors = model
    host = {"emb": np.zeros((12, 4), np.float32), "head": np.ones((6, 12), np.float32)}
    safetensors.numpy.save_file(host, tmp_path / "host.safetensors")
    flags = {"table": "w=emb", "resize": "w=12", "follow": "w=head", "verify": True}
    assert reshard.convert(source, result, into=tmp_path / "host.safetensors", **flags).verification
    stored = safetensors.numpy.load_file(result)
    np.testing.assert_array_equal(stored["head"], np.pad(tensors["head"], [(0, 0), (0, 2)]))
