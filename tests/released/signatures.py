"""Describes the signatures of the public functions, and compares them with the released ones."""

import inspect
import json
import pkgutil
import sys

import pytest

from tests.released.releases import SECOND

_ADAPTER = "reshard.adapter.TpuEmbeddingV3CheckpointAdapter"
# By the environment that can import them.
FUNCTIONS = {
    "dev": [
        *(f"reshard.{name}" for name in ("convert", "diff", "fit", "inspect", "open", "verify")),
        *("reshard.export_layouts", "reshard.load_layouts"),
        *("reshard.register", "reshard.restore_tables"),
        *(_ADAPTER, f"{_ADAPTER}.create_from_checkpoint", f"{_ADAPTER}.get_reshard_callback"),
        *(f"{_ADAPTER}.is_applicable", f"{_ADAPTER}.is_layouts_same"),
        f"{_ADAPTER}.initialize_reshard_callbacks",
    ],
    "jax": [
        "reshard.adapter.jax.load_tables",
        "reshard.adapter.jax.restore_checkpoint",
        "reshard.adapter.jax.restore_state",
        "reshard.adapter.keras_rs.restore_model",
    ],
    "torch": ["reshard.adapter.torchrec.load"],
}


def describe(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return {
        "positional": [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD],
        "keywords": [p.name for p in named if p.kind is p.KEYWORD_ONLY],
        "defaults": {p.name: p.default for p in named if p.default is not p.empty},
        "takes_edits": any(p.kind is p.VAR_KEYWORD for p in parameters),
    }


def assert_kept(name):
    """Every call that the released signature allowed is still allowed, with the same defaults."""
    signatures = SECOND.answers("signatures")
    released, found = signatures[name], describe(name)
    function = pkgutil.resolve_name(name)
    required = [each for each in released["positional"] if each not in released["defaults"]]
    inspect.signature(function).bind(*required)
    assert found["positional"][: len(released["positional"])] == released["positional"]
    for keyword, default in released["defaults"].items():
        assert found["defaults"].get(keyword, default) == default, keyword

    keywords = set(released["keywords"])
    if released["takes_edits"]:
        keywords.update(signatures["reshard.restore_tables"]["keywords"])
    if unlisted := keywords - {*found["positional"], *found["keywords"]}:
        # Only a call shows what `**edits` takes. It checks the keywords before the other arguments.
        assert found["takes_edits"], unlisted
        arguments = ["absent"] * len(required)
        with pytest.raises(TypeError, match="no_such_keyword"):
            function(*arguments, no_such_keyword=None)
        with pytest.raises(Exception) as failure:
            function(*arguments, **dict.fromkeys(unlisted))
        assert "keyword" not in str(failure.value)


if __name__ == "__main__":
    print(json.dumps({name: describe(name) for name in FUNCTIONS[sys.argv[1]]}))
