"""`reshard.restore_tables`, and which adapter serves a framework's layer."""

from __future__ import annotations

import importlib
from typing import Any, Protocol, cast

from typing_extensions import Unpack

from reshard import storage
from reshard.adapter.keywords import RestoreKeywords, naming_keywords, restore_request
from reshard.errors import RefusedError
from reshard.layout.table import TableLayout
from reshard.resolve.request import Request
from reshard.restore.restoration import Restored
from reshard.storage import PathLike

# By the package of a layer's class. Only that framework is imported.
_ADAPTERS = {
    "tensorflow": "reshard.adapter.tensorflow.tables",
    "tensorflow_recommenders": "reshard.adapter.tensorflow.tables",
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


@naming_keywords(RestoreKeywords)
def restore_tables(layer: Any, path: PathLike, **keywords: Unpack[RestoreKeywords]) -> Restored:
    """Fills a live layer's tables and slots from a checkpoint of any format and topology.

    The layer says which tables and slots there are and how they lie, so nothing is predicted. A
    table that has grown keeps its stored rows, and one that is not stored starts fresh.

    Args:
        edits_until: The edits apply only to a checkpoint of this step or an earlier one.
        allow_shrink: Consent to lose the last rows of a table that is now smaller.
        memory: The budget for extra host memory, 4 GiB by default.

    The other keywords mean what they do in `convert`.
    """
    request = restore_request(keywords)
    return adapter_for(layer).restore_tables(layer, storage.normalize(path), request)
