"""`reshard.restore_tables`, and which adapter serves a framework's layer."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from typing import Any, Protocol, cast

from reshard import storage
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.errors import RefusedError, suggestion
from reshard.layout.table import TableLayout
from reshard.resolve.request import Request
from reshard.restore.restoration import Restored
from reshard.restore.variables import DEFAULT_MEMORY
from reshard.storage import PathLike

# By the package of a layer's class. Only that framework is imported.
_ADAPTERS = {
    "tensorflow": "reshard.adapter.tensorflow.layers",
    "tensorflow_recommenders": "reshard.adapter.tensorflow.layers",
    "jax_tpu_embedding": "reshard.adapter.jax",
    "keras_rs": "reshard.adapter.keras_rs",
    "torchrec": "reshard.adapter.torchrec",
    "torch": "reshard.adapter.torchrec",
}


class Adapter(Protocol):
    def restore_tables(self, layer: Any, path: str, request: Request) -> Restored: ...

    def layouts_of(self, layer: Any) -> list[TableLayout]: ...


def adapter_for(layer: Any) -> Adapter:
    for kind in type(layer).__mro__:
        if module := _ADAPTERS.get(kind.__module__.partition(".")[0]):
            return cast(Adapter, importlib.import_module(module))
    raise RefusedError(
        f"This is a {type(layer).__name__}. Give the embedding layer itself: that of TensorFlow, "
        "tensorflow-recommenders, jax-tpu-embedding, keras-rs or TorchRec."
    )


@suggesting_keywords
def restore_tables(
    layer: Any,
    path: PathLike,
    *,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    keep: Strings = None,
    source_layouts: PathLike | None = None,
    embedding: str | None = None,
    only: Strings = None,
    drop: Strings = None,
    row_map: Pairs[Any] = None,
    vocab: Pairs[tuple[PathLike, PathLike] | str] = None,
    reserved: Pairs[Count] = None,
    resize: Pairs[Count] = None,
    widen: Pairs[Count] = None,
    rename: Pairs[str] = None,
    expand_rowwise: bool = False,
    drop_slots: bool = False,
    init: str | None = None,
    seed: Count | None = None,
    slot_init: Pairs[float | str] = None,
    allow_shrink: bool = False,
    memory: Count | None = None,
) -> Restored:
    """Fills a live layer's tables and slots from a checkpoint of any format and topology.

    The layer says which tables and slots there are and how they lie, so nothing is predicted. A
    table that has grown keeps its stored rows, and one that is not stored starts fresh.

    Args:
        allow_shrink: Consent to lose the last rows of a table that is now smaller.
        memory: The budget for extra host memory, 4 GiB by default.

    The other keywords mean what they do in `convert`.
    """
    request = make_request(locals(), DEFAULT_MEMORY)
    return adapter_for(layer).restore_tables(layer, storage.normalize(path), request)


def restore_request(edits: Mapping[str, Any]) -> Request:
    """For a framework's own entry point, which takes the keywords of `restore_tables`."""
    known = list(inspect.signature(restore_tables).parameters)[2:]
    for name in edits.keys() - known:
        raise TypeError(f"Unexpected keyword {name!r}. {suggestion(name, known)}")
    return make_request(edits, DEFAULT_MEMORY)
