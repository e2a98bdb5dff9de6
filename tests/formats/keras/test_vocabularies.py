"""After --vocab, a whole model that real Keras loads gives each token its old vector."""

import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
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
    return warnings_of(report), out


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


def warnings_of(report):
    return [each.code for each in report.remarks if each.level == "warning"]


def assert_same_outputs(path, model):
    outputs = (each(tensor_of(KEPT)) for each in (keras.saving.load_model(path), model))
    for new, old in zip(*outputs, strict=True):
        np.testing.assert_array_equal(new, old)


def refreshed_with_a_peer(folder, shares_lookup, **flags):
    """Returns a model with a second table of as many rows, and the flags that ship into it."""
    tokens = keras.Input((1,), dtype="string")
    ids = layers.StringLookup(vocabulary=OLD, name="ids")(tokens)
    other_ids = ids if shares_lookup else layers.StringLookup(vocabulary=OLD, name="more")(tokens)
    outputs = [
        layers.Embedding(5, 16, name="item")(ids),
        layers.Embedding(5, 1, name="peer")(other_ids),
    ]
    (model := keras.Model(tokens, outputs)).save(host := folder / "m.keras")
    _, refreshed = refresh(folder, "m.keras", 1, new=OLD[::-1], **flags)
    asset = {"config/ids": folder / "new.txt"}
    return model, refreshed, {"into": host, "table": "item=item", "asset": asset}


def test_the_lookup_of_another_table_does_not_hinder_shipping(tmp_path):
    model, refreshed, flags = refreshed_with_a_peer(tmp_path, shares_lookup=False)
    reshard.convert(refreshed, tmp_path / "shipped.keras", strict=True, **flags)
    assert_same_outputs(tmp_path / "shipped.keras", model)


PEER = "layers/embedding_1/vars/0"


@pytest.mark.parametrize("advice", [{"with_dense": True}, {"follow": {"item": PEER}}])
def test_a_bias_of_the_host_is_not_left_in_the_old_order_unsaid(tmp_path, advice):
    model, refreshed, flags = refreshed_with_a_peer(tmp_path, True, follow={"item": PEER})
    report = reshard.convert(refreshed, tmp_path / "wrong.keras", **flags)
    assert [each.tensors for each in report.remarks if each.level == "warning"] == [(PEER,)]
    reshard.convert(refreshed, tmp_path / "shipped.keras", strict=True, **flags, **advice)
    assert_same_outputs(tmp_path / "shipped.keras", model)


def test_a_table_that_shares_the_replaced_vocabulary_is_warned_of(tmp_path):
    _, refreshed, flags = refreshed_with_a_peer(tmp_path, shares_lookup=True)
    flags["table"] = ["item=item", "peer=peer"]
    report = reshard.convert(refreshed, tmp_path / "shipped.keras", **flags)
    assert warnings_of(report) == ["shared-vocabulary"]


@pytest.mark.parametrize("kind", ["strings", "asset"])
def test_models_with_no_note_are_compared_by_their_own_vocabularies(tmp_path, kind):
    model, _ = lookup_model(lookup := LOOKUPS[kind]())
    model.save(host := tmp_path / "m.keras")
    _, refreshed = refresh(tmp_path, "m.keras", lookup.vocabulary_size() - len(OLD), new=OLD[::-1])
    keras.saving.load_model(refreshed).save(trained := tmp_path / "trained.keras")
    flags = {"into": host, "table": "item=item"}
    (warning,) = reshard.convert(trained, tmp_path / "wrong.keras", **flags).warnings
    asset = {warning.split("'")[1]: tmp_path / "new.txt"}
    reshard.convert(trained, tmp_path / "shipped.keras", strict=True, asset=asset, **flags)
    assert_same_outputs(tmp_path / "shipped.keras", model)
    reshard.convert(trained, tmp_path / "same.keras", strict=True, **flags | {"into": refreshed})


def test_an_export_whose_program_holds_the_vocabulary_is_warned_of(tmp_path):
    model, _ = lookup_model(layers.StringLookup(vocabulary=OLD))
    model.save(tmp_path / "m.keras")
    model.export(export := tmp_path / "export", verbose=False)
    keras.Sequential([keras.Input((1,)), model.layers[1]]).export(tmp_path / "ids", verbose=False)
    _, refreshed = refresh(tmp_path, "m.keras", 1, new=OLD[::-1])
    assert reshard.inspect(export).table_flags == ["--table item=variables/0"]
    flags = {"table": "item=item", "format": "savedmodel", "key": "variables/0"}
    report = reshard.convert(refreshed, tmp_path / "a", into=export, **flags)
    assert warnings_of(report) == ["stale-vocabulary"]
    assert not reshard.convert(refreshed, tmp_path / "b", into=tmp_path / "ids", **flags).warnings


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


def test_a_table_that_shares_the_refreshed_lookup_is_warned_of(tmp_path):
    model, _, flags = refreshed_with_a_peer(tmp_path, shares_lookup=True)
    files, out = (tmp_path / "old.txt", tmp_path / "new.txt"), tmp_path / "both.keras"
    tables = {"table": ["item=item", "peer=peer"], "reserved": {"item": 1}}
    report = reshard.convert(flags["into"], tmp_path / "one.keras", vocab={"item": files}, **tables)
    assert warnings_of(report) == ["shared-vocabulary"]
    tables["reserved"]["peer"] = 1
    reshard.convert(flags["into"], out, vocab={"item": files, "peer": files}, strict=True, **tables)
    assert_same_outputs(out, model)


@pytest.mark.parametrize("wrong", [0, 2])
def test_reserved_rows_that_the_lookup_contradicts_are_refused(tmp_path, wrong):
    chain = layers.StringLookup(vocabulary=OLD), layers.Embedding(len(OLD) + 2, 16, name="item")
    (model := keras.Sequential([keras.Input((1,), dtype="string"), *chain])).save(
        tmp_path / "m.keras"
    )
    with pytest.raises(RefusedError, match=r"pass --reserved item=1\.$"):
        refresh(tmp_path, "m.keras", wrong)
    host = refresh(tmp_path, "m.keras", 1)[1].rename(tmp_path / "host.keras")
    assert_same_outputs(host, model)
    with pytest.raises(RefusedError, match=r"pass --reserved item=1\.$"):
        refresh(tmp_path, "m.keras", wrong, into=host)


def test_a_lookup_that_also_feeds_the_wide_part_is_warned_of(tmp_path):
    ids = layers.StringLookup(vocabulary=OLD)(tokens := keras.Input((1,), dtype="string"))
    deep = layers.Flatten()(layers.Embedding(5, 16, name="item")(ids))
    wide = layers.CategoryEncoding(5)(layers.Flatten()(ids))
    keras.Model(tokens, layers.Dense(1)(layers.Concatenate()([deep, wide]))).save(
        tmp_path / "m.keras"
    )
    assert refresh(tmp_path, "m.keras", 1, new=OLD[::-1])[0] == ["shared-vocabulary"]


@keras.saving.register_keras_serializable()
class ListedTower(keras.Model):
    """It keeps its tokens in a field of its own."""

    def __init__(self, tokens):
        super().__init__()
        self.lookup = layers.StringLookup(vocabulary=tokens)
        self.table = layers.Embedding(len(tokens) + 1, 16, name="item")
        self.table.build()
        self.built = True

    def get_config(self):
        return {"tokens": self.lookup.input_vocabulary}


def test_old_tokens_in_a_models_own_field_are_warned_of(tmp_path):
    ListedTower(OLD).save(tmp_path / "m.keras")
    assert refresh(tmp_path, "m.keras", 1, new=OLD[::-1])[0] == ["stale-vocabulary"]


def test_the_other_lookup_of_a_subclassed_model_is_not_warned_of(tmp_path):
    adapted((model := Tower()).lookup)
    model.users = layers.StringLookup()
    model.users.set_vocabulary(["ann", "bo"])
    model.save(tmp_path / "m.keras")
    assert not refresh(tmp_path, "m.keras", 1, new=OLD[::-1])[0]


def test_a_trained_model_ships_with_no_word_of_its_state(tmp_path):
    model = keras.Sequential([keras.Input((1,)), layers.Embedding(5, 16, name="item")])
    model.compile("adam", "mse")
    model.export(export := tmp_path / "export", verbose=False)
    model.train_on_batch(ids := np.arange(5, dtype="float32")[:, None], np.ones((5, 1, 16)))
    model.save(tmp_path / "m.keras")
    flags = {"table": "item=item", "format": "savedmodel", "key": "variables/0", "strict": True}
    reshard.convert(tmp_path / "m.keras", tmp_path / "out", into=export, **flags)
    shipped = tf.saved_model.load(str(tmp_path / "out"))
    np.testing.assert_array_equal(shipped.serve(ids), model(ids))
