"""A table and the output layer that is tied to it change together."""

import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torchsnapshot import Snapshot

import reshard

KEY = "model.embed_tokens.weight"


class Tied(torch.nn.Module):
    def __init__(self, rows=20, bias=False):
        super().__init__()
        self.wte, self.lm_head = torch.nn.Embedding(rows, 4), torch.nn.Linear(4, rows, bias)
        self.lm_head.weight = self.wte.weight


def new_table(folder, shape=(20, 4)):
    table = torch.rand(shape)
    save_file({"embeddings.words.weight": table}, folder / "new.safetensors")
    return folder / "new.safetensors", table


@pytest.mark.parametrize("key", ["wte.weight", "lm_head.weight"])
@pytest.mark.parametrize("keep_vars", [False, True])
def test_into_replaces_shared_storage(tmp_path, key, keep_vars):
    torch.save((model := Tied()).state_dict(keep_vars=keep_vars), tmp_path / "host.pt")
    (source, table), flags = new_table(tmp_path), {"into": tmp_path / "host.pt", "key": key}
    assert reshard.convert(source, tmp_path / "out.pt", verify=True, **flags).verification.ok
    state = torch.load(tmp_path / "out.pt")
    assert state["wte.weight"].data_ptr() == state["lm_head.weight"].data_ptr()
    model.load_state_dict(state)
    assert torch.equal(model.wte.weight, table)


def _snapshot_load(path, model):
    Snapshot(str(path)).restore({"model": model})


STORES = {
    "in.pt": (
        lambda path, model: torch.save(model.state_dict(), path),
        lambda path, model: model.load_state_dict(torch.load(path)),
    ),
    "in.safetensors": (
        lambda path, model: save_file({k: t.clone() for k, t in model.state_dict().items()}, path),
        lambda path, model: model.load_state_dict(load_file(path)),
    ),
    "dcp": (
        lambda path, model: dcp.save(model.state_dict(), checkpoint_id=path, no_dist=True),
        lambda path, model: dcp.load(model.state_dict(), checkpoint_id=path, no_dist=True),
    ),
    "snapshot": (lambda path, model: Snapshot.take(str(path), {"model": model}), _snapshot_load),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", STORES)
def test_edits_reach_both_copies(tmp_path, name):
    (save, load), source, out = STORES[name], tmp_path / name, tmp_path / "out" / name
    save(source, old := Tied())
    table = {"words": "model/wte.weight" if name == "snapshot" else "wte.weight"}
    flags = {"table": table, "row_map": {"words": [*range(19, -1, -1), -1, -1]}}
    assert reshard.convert(source, out, verify=True, **flags).verification.ok
    assert reshard.verify(source, out, **flags).ok
    untied = Tied(22)
    untied.lm_head.weight = torch.nn.Parameter(torch.zeros(22, 4))
    load(out, untied)
    assert torch.equal(untied.wte.weight[:20], old.wte.weight.flip(0))
    assert torch.equal(untied.wte.weight, untied.lm_head.weight)


def test_verify_sees_a_copy_that_differs_in_one_cell(tmp_path):
    STORES["in.safetensors"][0](source := tmp_path / "in.safetensors", Tied(9000))
    state = load_file(source)
    state["lm_head.weight"] = state["lm_head.weight"].clone()
    state["lm_head.weight"][-1, -1] += 1
    save_file(state, tmp_path / "out.safetensors")
    assert not reshard.verify(source, tmp_path / "out.safetensors", table="t=wte.weight").ok


def test_a_frozen_copy_of_the_model_is_not_tied(tmp_path):
    old = torch.rand(20, 4)
    torch.save({"student.wte.weight": old, "teacher.wte.weight": old.clone()}, tmp_path / "host.pt")
    flags = {"into": tmp_path / "host.pt", "key": "student.wte.weight"}
    reshard.convert(new_table(tmp_path)[0], tmp_path / "out.pt", **flags)
    assert torch.equal(torch.load(tmp_path / "out.pt")["teacher.wte.weight"], old)


@pytest.mark.parametrize("tied", [True, False])
def test_a_hugging_face_folder_with_both_copies(tmp_path, tied):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, tie_word_embeddings=tied, **sizes
    )
    config.save_pretrained(host := tmp_path / "host")
    state = transformers.LlamaForCausalLM(config).state_dict()
    state["lm_head.weight"] = state[KEY].clone()
    save_file(state, host / "model.safetensors", {"format": "pt"})
    source, table = new_table(tmp_path, (20, 16))
    assert reshard.convert(
        source, tmp_path / "out", into=host, key=KEY, verify=True
    ).verification.ok
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(model.get_input_embeddings().weight, table)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert torch.equal(model.lm_head.weight, table if tied else state[KEY])

    flags = {"table": {"words": KEY}, "resize": "words=24"}
    assert "vocab_size" in "".join(reshard.convert(host, tmp_path / "grown", **flags).warnings)
    if tied:
        file = tmp_path / "grown/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"vocab_size": 24}))
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "grown")
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert torch.equal(model.lm_head.weight[:20], state[KEY])


def test_two_tables_in_one_storage_cannot_part(tmp_path):
    shared, source, out = torch.rand(20, 4), tmp_path / "in.pt", tmp_path / "out.pt"
    keys = [f"{tower}.embedding_bags.item.weight" for tower in "ab"]
    torch.save(dict.fromkeys(keys, shared), source)
    with pytest.raises(reshard.RefusedError, match=r"are tied.*--table.*--keep"):
        reshard.convert(source, out, resize="a:item=25")
    for flags in ({"table": {"item": keys[0]}, "resize": "item=25"}, {"dtype": "float16"}):
        assert reshard.convert(source, out, overwrite=True, verify=True, **flags).verification.ok
        assert len({tensor.data_ptr() for tensor in torch.load(out).values()}) == 1
    flags = {"resize": "a:item=25", "keep": keys[1], "overwrite": True, "verify": True}
    assert reshard.convert(source, out, **flags).verification.ok
    assert [len(tensor) for tensor in torch.load(out).values()] == [25, 20]


def test_dropping_a_table_does_not_drop_its_copy_unasked(tmp_path):
    torch.save((model := Tied()).state_dict(keep_vars=True), tmp_path / "in.pt")
    flags = {"table": "t=wte.weight", "drop": "t", "add": "new=3x4"}
    with pytest.raises(reshard.RefusedError, match=r"--keep lm_head\.weight"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags)
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", keep="lm_head.weight", **flags)
    assert torch.equal(torch.load(tmp_path / "out.pt")["lm_head.weight"], model.wte.weight)


def test_views_and_biases_that_stay_behind_are_named(tmp_path):
    state = Tied(bias=True).state_dict()
    torch.save(state | {"top": state["wte.weight"][:5]}, tmp_path / "in.pt")
    flags = {"table": "t=wte.weight", "row_map": {"t": np.arange(20)[::-1]}}
    warnings = "".join(reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags).warnings)
    assert ("'top' is a view" in warnings, "'lm_head.bias'" in warnings) == (True, True)


def test_both_copies_may_be_named_and_given_the_same_edit(tmp_path):
    torch.save((old := Tied()).state_dict(), source := tmp_path / "in.pt")
    rows, out = [*range(19, -1, -1), -1], tmp_path / "out.pt"
    flags = {"table": {"a": "wte.weight", "b": "lm_head.weight"}, "overwrite": True}
    for init in ("normal", "zeros"):
        report = reshard.convert(source, out, row_map={"a": rows, "b": rows}, init=init, **flags)
        state, apart = torch.load(out), "stored apart" in "".join(report.warnings)
        assert len({t.data_ptr() for t in state.values()}) - 1 == apart == (init == "normal")
        assert all(torch.equal(t[:20], old.wte.weight.flip(0)) for t in state.values())
    with pytest.raises(reshard.RefusedError, match="different rows"):
        reshard.convert(source, out, row_map={"a": rows, "b": rows[::-1]}, **flags)
