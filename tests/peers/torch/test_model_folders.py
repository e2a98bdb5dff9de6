"""Hugging Face folders: what goes by the tokens moves, and what stays stale is named."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reshard

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"t{n}" for n in range(25))]
WORDS = {"w": "bert.embeddings.word_embeddings.weight"}


def randomized(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.normal_()
    return model.eval()


@pytest.fixture
def bert(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(TOKENS), num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    model = randomized(transformers.BertForMaskedLM(config))
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in/vocab.txt").write_text("\n".join(TOKENS))
    return model


def warnings_of(report):
    return {each.code: each.message for each in report.remarks if each.level == "warning"}


def test_a_bias_grows_with_its_table(bert, tmp_path):
    flags = {"table": WORDS, "resize": "w=35", "follow": "w=cls.predictions.bias", "verify": True}
    report = reshard.convert(tmp_path / "in", tmp_path / "out", **flags)
    assert report.verification.ok
    assert "stale-vocabulary" not in warnings_of(report)
    grown = transformers.BertForMaskedLM.from_pretrained(tmp_path / "out", vocab_size=35)
    ids = torch.tensor([[2, 7, 29, 3]])
    torch.testing.assert_close(grown(ids).logits[..., :30], bert(ids).logits)
    assert not grown.cls.predictions.bias[30:].any()


def test_a_bias_of_one_row_follows_a_new_order(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=30, d_model=16, **sizes)
    bart = randomized(transformers.BartForConditionalGeneration(config))
    bart.save_pretrained(tmp_path / "in")
    order = np.array([0, 1, 2, *np.random.default_rng(0).permutation(range(3, 30))])
    flags = {"table": "w=model.shared.weight", "row_map": {"w": order}}
    unsaid = reshard.convert(tmp_path / "in", tmp_path / "out", dry_run=True, **flags)
    assert "final_logits_bias" in warnings_of(unsaid)["may-follow"]
    reshard.convert(tmp_path / "in", tmp_path / "out", follow="w=final_logits_bias", **flags)
    moved = transformers.BartForConditionalGeneration.from_pretrained(tmp_path / "out")
    ids = torch.tensor([[5, 9, 28]])
    expected = bart(torch.tensor(order)[ids]).logits[..., order]
    torch.testing.assert_close(moved(ids).logits, expected)


def test_a_tokenizer_for_the_old_ids_is_named_and_not_rewritten(bert, tmp_path):
    flags = {"table": WORDS, "row_map": {"w": np.arange(30)[::-1]}}
    report = reshard.convert(tmp_path / "in", tmp_path / "out", **flags)
    assert "'vocab.txt'" in warnings_of(report)["stale-vocabulary"]
    assert (tmp_path / "out/vocab.txt").read_text() == "\n".join(TOKENS)


def test_the_advice_for_more_positions_can_be_followed(bert, tmp_path):
    flags = {"table": "p=bert.embeddings.position_embeddings.weight", "resize": "p=24"}
    (advice,) = reshard.convert(tmp_path / "in", tmp_path / "out", **flags).warnings
    field = advice.split()[-1].rstrip(".")
    assert field != "vocab_size"
    grown = transformers.BertForMaskedLM.from_pretrained(tmp_path / "out", **{field: 24})
    assert grown(torch.ones(1, 24, dtype=torch.long)).logits.shape == (1, 24, 30)


def test_a_trainer_is_said_to_restart_its_schedule(bert, tmp_path):
    for name in ("optimizer.pt", "scheduler.pt"):
        torch.save({}, tmp_path / "in" / name)
    report = reshard.convert(tmp_path / "in", tmp_path / "out", table=WORDS, resize="w=35")
    assert "schedule" in warnings_of(report)["new-optimizer-needed"]
    assert not (tmp_path / "out/optimizer.pt").exists()


@pytest.mark.parametrize("folder", ["out", "out/", "out-v1.5"])
@pytest.mark.parametrize(
    ("name", "save", "load"),
    [("safetensors", save_file, load_file), ("bin", torch.save, torch.load)],
)
def test_an_adapter_comes_out_as_an_adapter(tmp_path, name, save, load, folder):
    """The files and keys are those of peft 0.22, for LoRA on a table that it saves as well."""
    module = "base_model.model.model.embed_tokens"
    table, factor = f"{module}.base_layer.weight", f"{module}.lora_embedding_A"
    tensors = {table: torch.rand(30, 8), factor: torch.rand(2, 30)}
    (source := tmp_path / "in").mkdir()
    save(tensors, source / f"adapter_model.{name}")
    (source / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    flags = {"table": {"w": table}, "resize": "w=32", "follow": {"w": factor}, "verify": True}
    report = reshard.convert(source, f"{tmp_path}/{folder}", **flags)
    assert report.verification.ok
    assert not report.warnings
    assert {f.name for f in (tmp_path / folder).iterdir()} == {f.name for f in source.iterdir()}
    found = load(tmp_path / folder / f"adapter_model.{name}")
    assert torch.equal(found[table][:30], tensors[table])
    assert torch.equal(found[factor], torch.nn.functional.pad(tensors[factor], (0, 2)))
