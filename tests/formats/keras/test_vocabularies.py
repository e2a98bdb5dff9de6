"""After --vocab, a whole model that real Keras loads gives each token its old vector."""

import shlex

import keras
import numpy as np
import pytest
from keras import layers

import reshard
from reshard.errors import RefusedError

OLD, NEW = ["10", "20", "30", "40"], ["40", "50", "10", "30", "60"]
KEPT = ["10", "30", "40", "99"]


def adapted(layer):
    """A layer that keeps its vocabulary in an asset."""
    layer.set_vocabulary(OLD)
    return layer


LOOKUPS = {
    "integers": lambda: layers.IntegerLookup(vocabulary=list(map(int, OLD)), mask_token=0),
    "strings": lambda: layers.StringLookup(vocabulary=np.array(OLD), max_tokens=5),
    "asset": lambda: adapted(layers.StringLookup(num_oov_indices=2)),
    "text": lambda: adapted(layers.TextVectorization(output_sequence_length=1)),
}


def refresh(folder, file, reserved, old=OLD, new=NEW, **flags):
    for name, tokens in ("old.txt", old), ("new.txt", new):
        (folder / name).write_text("\n".join(tokens))
    flags |= {"vocab": {"item": (folder / "old.txt", folder / "new.txt")}, "table": "item=item"}
    out = folder / "out" / file
    report = reshard.convert(folder / file, out, reserved={"item": reserved}, verify=True, **flags)
    assert report.verification.ok
    return [each.code for each in report.remarks if each.level == "warning"], out


def tensor_of(tokens, dtype="string"):
    column = [[int(token) if dtype == "int64" else token] for token in tokens]
    return keras.ops.convert_to_tensor(column, dtype)


def lookup_model(lookup):
    dtype = "int64" if isinstance(lookup, layers.IntegerLookup) else "string"
    table = layers.Embedding(lookup.vocabulary_size(), 16, name="item")
    return keras.Sequential([keras.Input((1,), dtype=dtype), lookup, table]), dtype


@pytest.mark.parametrize(
    ("kind", "file"), [*((kind, "m.keras") for kind in LOOKUPS), ("integers", "m.h5")]
)
def test_a_vocabulary_that_equals_old_becomes_new(tmp_path, kind, file):
    model, dtype = lookup_model(lookup := LOOKUPS[kind]())
    model.save(tmp_path / file)
    reserved = lookup.vocabulary_size() - len(OLD)
    warnings, out = refresh(tmp_path, file, reserved)
    assert not warnings
    moved = keras.saving.load_model(out)
    np.testing.assert_array_equal(moved(tensor_of(KEPT, dtype)), model(tensor_of(KEPT, dtype)))
    ids = moved.layers[0](tensor_of(NEW, dtype)).numpy().ravel()
    assert list(ids) == list(range(reserved, reserved + len(NEW)))


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("strings", {"old": OLD[::-1]}),
        ("asset", {"old": OLD[::-1]}),
        ("asset", {"old": OLD[1:]}),
        ("integers", {"new": [*OLD, "no number"]}),
    ],
)
def test_a_vocabulary_that_cannot_follow_is_warned_of(tmp_path, kind, flags):
    model, _ = lookup_model(lookup := LOOKUPS[kind]())
    model.save(tmp_path / "m.keras")
    warnings, _ = refresh(tmp_path, "m.keras", lookup.vocabulary_size() - len(OLD), **flags)
    assert warnings == ["stale-vocabulary"]


def test_a_host_that_has_new_already_gets_no_warning(tmp_path):
    model, _ = lookup_model(layers.StringLookup(vocabulary=OLD))
    model.save(tmp_path / "m.keras")
    lookup_model(layers.StringLookup(vocabulary=NEW))[0].save(tmp_path / "host.keras")
    warnings, out = refresh(tmp_path, "m.keras", 1, into=tmp_path / "host.keras")
    assert not warnings
    moved = keras.saving.load_model(out)
    np.testing.assert_array_equal(moved(tensor_of(KEPT)), model(tensor_of(KEPT)))


@pytest.mark.parametrize(("kind", "file"), [("asset", "m.keras"), ("integers", "m.h5")])
def test_a_host_in_old_gets_new_in_one_step_or_by_the_advised_flag(tmp_path, kind, file):
    model, dtype = lookup_model(lookup := LOOKUPS[kind]())
    model.save(tmp_path / file)
    model.save(host := tmp_path / f"host-{file}")
    reserved = lookup.vocabulary_size() - len(OLD)
    warnings, refreshed = refresh(tmp_path, file, reserved, new=OLD[::-1], into=host)
    assert not warnings
    paths, flags = (refreshed, tmp_path / "shipped" / file), {"into": host, "table": "item=item"}
    with pytest.raises(RefusedError, match="would serve wrong vectors") as refusal:
        reshard.convert(*paths, **flags)
    reshard.convert(*paths, asset=shlex.split(str(refusal.value).split("--asset")[1]), **flags)
    for path in paths:
        vectors = keras.saving.load_model(path)(tensor_of(KEPT, dtype))
        np.testing.assert_array_equal(vectors, model(tensor_of(KEPT, dtype)))


def test_an_equal_vocabulary_of_something_else_stays(tmp_path):
    tokens = keras.Input((1,), dtype="string")
    outputs = [
        layers.Embedding(rows, 16, name=name)(layers.StringLookup(vocabulary=OLD)(tokens))
        for name, rows in [("item", 5), ("history", 50)]
    ]
    outputs.append(adapted(layers.StringLookup(output_mode="multi_hot"))(tokens))
    (model := keras.Model(tokens, outputs)).save(tmp_path / "m.keras")
    warnings, out = refresh(tmp_path, "m.keras", 1)
    assert not warnings
    moved = keras.saving.load_model(out)
    for new, old in zip(moved(tensor_of(KEPT)), model(tensor_of(KEPT)), strict=True):
        np.testing.assert_array_equal(new, old)


def test_an_asset_that_is_replaced_by_hand_reaches_its_second_copy(tmp_path):
    model, _ = lookup_model(adapted(layers.TextVectorization(max_tokens=6)))
    model.save(tmp_path / "m.keras")
    (tmp_path / "mine.txt").write_text("\n".join(["", "[UNK]", *"abcde"]))
    asset = {"layers/text_vectorization/vocabulary.txt": tmp_path / "mine.txt"}
    warnings, out = refresh(tmp_path, "m.keras", 2, asset=asset)
    assert not warnings
    assert keras.saving.load_model(out).layers[0].get_vocabulary()[2:] == list("abcde")


@keras.saving.register_keras_serializable()
class Tower(keras.Model):
    """Its config lists no layers."""

    def __init__(self, rows=5, **options):
        super().__init__(**options)
        self.lookup, self.table = layers.StringLookup(), layers.Embedding(rows, 16, name="item")
        self.table.build()
        self.built = True

    def call(self, tokens):
        return self.table(self.lookup(tokens))


def test_the_asset_of_a_subclassed_model(tmp_path):
    adapted((model := Tower()).lookup)
    model.save(tmp_path / "m.keras")
    warnings, out = refresh(tmp_path, "m.keras", 1, new=OLD[::-1])
    assert not warnings
    moved = keras.saving.load_model(out)
    assert moved.lookup.get_vocabulary() == ["[UNK]", *OLD[::-1]]
    np.testing.assert_array_equal(moved(tensor_of(KEPT)), model(tensor_of(KEPT)))
