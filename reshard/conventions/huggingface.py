"""What the files of a Hugging Face folder are, and what its config says about the tables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

CONFIG = "config.json"
TRAINER_STATE = re.compile(r"optimizer\.(pt|bin)|global_step\d+/.*", re.DOTALL)
MODEL_COPY = re.compile(
    r"((pytorch_|tf_|flax_|rust_|adapter_)?model|consolidated)[^/]*"
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot)(\.index\.json)?"
    r"|(onnx|openvino|original|checkpoint-\d+)/.*|.*\.(gguf|onnx|onnx_data)",
    re.DOTALL,
)
"""Files that hold the weights again, in another format or from another step."""
TOKENIZER = re.compile(
    r"tokenizer[^/]*|vocab\.(txt|json)|merges\.txt|added_tokens\.json|[^/]*(spiece|piece\.bpe)\.model"
)

_OFTEN_TIED = re.compile(
    r"(?P<model>(?:.*?[./])??)"
    r"(lm_head|output|embed_out|shared|(en|de)coder\.embed_tokens"
    r"|(lm_head|cls\.predictions)\.decoder)\.weight",
    re.DOTALL,
)
_NOT_TOKENS = re.compile(r"position|(^|[._])(wpe|pos)[._]|token_type|segment")


def may_be_tied(other: str, table: str, config: Mapping[str, Any] | None) -> bool:
    """Tells whether the config or the keys suggest that a tensor is tied to a table.

    Most models tie their output layer, unless their config says no.
    """
    if config is not None and config.get("tie_word_embeddings", True):
        return other.endswith("weight")
    match = _OFTEN_TIED.fullmatch(other)
    # T5's encoder and decoder share their table even where the config unties the output layer.
    untied = config is not None and not other.endswith(("embed_tokens.weight", "shared.weight"))
    return bool(match and table.startswith(match["model"])) and not untied


def goes_by_tokens(key: str) -> bool:
    """Tells a table of tokens from one of positions or of segments."""
    return not _NOT_TOKENS.search(key)


def rows_field(key: str, config: Mapping[str, Any] | None) -> str:
    """Returns the field of the config that holds the number of a table's rows."""
    if goes_by_tokens(key):
        return "vocab_size"
    if "token_type" in key or "segment" in key:
        return "type_vocab_size"
    return "n_positions" if config and "n_positions" in config else "max_position_embeddings"
