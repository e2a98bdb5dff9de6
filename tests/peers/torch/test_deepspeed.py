import numpy as np
import pytest
import torch
import transformers

import reshard
from tests.peers.torch.tables import SHAPES

KEY = "model.embed_tokens.weight"


def parameters(folder):
    from deepspeed.inference.v2.checkpoint import HuggingFaceCheckpointEngine

    return list(HuggingFaceCheckpointEngine(str(folder)).parameters())


@pytest.fixture(params=["1GB", "6KB"], ids=["one file", "sharded"])
def folder(request, tmp_path):
    rows, width = SHAPES["user"]
    config = transformers.LlamaConfig(
        vocab_size=rows,
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(tmp_path / "llama", max_shard_size=request.param)
    return tmp_path / "llama"


def test_reads_word_embeddings(folder, tmp_path):
    reshard.convert(folder, tmp_path / "out", table={"words": KEY}, format="tf", to="v6e-4")
    found = reshard.open(tmp_path / "out").tables["words"][:]
    np.testing.assert_array_equal(found, dict(parameters(folder))[KEY].float())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_engine_yields_our_table_once(folder, sparsecore, tmp_path, dtype):
    source, out = sparsecore.adagrad, tmp_path / "out"
    flags = {"into": folder, "key": KEY, "dtype": dtype, "drop_slots": True}
    flags["drop"] = [name for name in SHAPES if name != "user"]
    reshard.convert(source.path, out, **flags)
    assert reshard.verify(source.path, out, **flags).ok
    table = torch.from_numpy(source.values["user"]["parameters"]).to(getattr(torch, dtype))
    expected, found = dict(parameters(folder)) | {KEY: table}, parameters(out)
    assert sorted(key for key, _ in found) == sorted(expected)
    for key, tensor in found:
        assert tensor.dtype == expected[key].dtype
        assert torch.equal(tensor, expected[key])
    assert {path.name for path in out.iterdir()} == {path.name for path in folder.iterdir()}
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=table.dtype)
    assert torch.equal(model.get_input_embeddings().weight, table)


def test_a_folder_gets_the_asked_dtype(folder, tmp_path):
    reshard.convert(folder, tmp_path / "out", table={"words": KEY}, dtype="float16")
    (table,) = [tensor for key, tensor in parameters(tmp_path / "out") if key == KEY]
    assert table.dtype == torch.float16
    assert torch.equal(table, dict(parameters(folder))[KEY].half())
