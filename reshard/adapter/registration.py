"""`reshard.register`: which embeddings are restored by us, and with what options."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.errors import RefusedError
from reshard.resolve.request import Request
from reshard.restore.variables import DEFAULT_MEMORY
from reshard.storage import PathLike

_LOCK = threading.Lock()
_ACTIVE: list[Registration] = []
_UNHOOK: list[Callable[[], None]] = []


class Registration:
    """Undone by `undo()`, or on leaving a `with` block."""

    def __init__(self, embedding: Any, request: Request) -> None:
        self._embedding = None if embedding is None else weakref.ref(embedding)
        self._request = request

    def undo(self) -> None:
        """A restore that has reached its embedding still completes when that is built."""
        with _LOCK:
            if self in _ACTIVE:
                _ACTIVE.remove(self)
                if not _ACTIVE:
                    _UNHOOK.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


@suggesting_keywords
def register(
    embedding: Any = None,
    *,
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
) -> Registration:
    """Makes `tf.train.Checkpoint.restore` reshard this embedding, or every one.

    `rename` maps stored table names to the job's. `allow_shrink` consents to losing the last rows
    of a table that is now smaller. `memory` bounds the extra host memory (default 4 GiB).
    The other keywords mean what they do in `convert`, for each embedding that has such a table.
    """
    request = make_request({**locals(), "embedding": None}, DEFAULT_MEMORY)
    from reshard.adapter.tensorflow import internals

    internals.require_support()
    if embedding is not None and not isinstance(embedding, internals.EmbeddingBase):
        raise RefusedError(
            "register() takes a TPUEmbeddingV2 or a TPUEmbeddingForServing, and this is a "
            f"{type(embedding).__name__}. With no argument, it finds every embedding by itself."
        )
    registration = Registration(embedding, request)
    with _LOCK:
        if not _ACTIVE:
            _UNHOOK.append(internals.intercept(_handles))
        _ACTIVE.append(registration)
    return registration


def _handles(position: Any, trackable: Any) -> bool:
    """The latest registration for this very embedding counts, or else the latest for all."""
    from reshard.adapter.tensorflow import internals, restoration

    active = list(_ACTIVE)
    for_all = [entry for entry in active if entry._embedding is None]
    if not isinstance(trackable, internals.EmbeddingBase):
        if for_all:
            restoration.refuse_older_embedding(position, trackable)
        return False
    own = [entry for entry in active if entry._embedding and entry._embedding() is trackable]
    if chosen := own or for_all:
        restoration.take_over(position, trackable, chosen[-1]._request)
    return bool(chosen)
