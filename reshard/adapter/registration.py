"""`reshard.register`: which embeddings are restored by us, and with what options."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from typing_extensions import Self, Unpack

from reshard.adapter.keywords import RegisterKeywords, naming_keywords, restore_request
from reshard.errors import RefusedError
from reshard.resolve.request import Request

_LOCK = threading.Lock()
_ACTIVE: list[Registration] = []
_UNHOOK: list[Callable[[], None]] = []


class Registration:
    """What `register` returns. It ends with `undo()`, or on leaving a `with` block."""

    def __init__(self, embedding: Any, request: Request) -> None:
        self._embedding = None if embedding is None else weakref.ref(embedding)
        self._request = request

    def undo(self) -> None:
        """Ends the registration. A restore that has reached its embedding still completes."""
        with _LOCK:
            if self in _ACTIVE:
                _ACTIVE.remove(self)
                if not _ACTIVE:
                    _UNHOOK.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


@naming_keywords(RegisterKeywords)
def register(embedding: Any = None, **keywords: Unpack[RegisterKeywords]) -> Registration:
    """Makes `tf.train.Checkpoint.restore` reshard this embedding, or every one.

    The keywords mean what they do in `restore_tables`, for each embedding that has such a table.
    """
    request = restore_request(keywords)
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
    """Sees each object that TensorFlow is about to restore. Returns whether we restore it."""
    from reshard.adapter.tensorflow import internals, takeover

    active = list(_ACTIVE)
    for_all = [entry for entry in active if entry._embedding is None]

    def request_for(embedding: Any) -> Request | None:
        """The latest registration for this very embedding counts, or else the latest for all."""
        own = [entry for entry in active if entry._embedding and entry._embedding() is embedding]
        chosen = own or for_all if isinstance(embedding, internals.EmbeddingBase) else []
        return chosen[-1]._request if chosen else None

    if for_all:
        takeover.refuse_older_embedding(position, trackable)
    found = {position.proto_id: trackable}
    # TensorFlow restores one object after another. By starting at the root, we can stop before
    # any has changed, and can claim a follower before TensorFlow has met it.
    looks_ahead = any(entry._request.strict or entry._request.reading.follow for entry in active)
    if looks_ahead and position.proto_id == 0:
        found = internals.matched_objects(position.checkpoint)
    ours = {node: (each, request) for node, each in found.items() if (request := request_for(each))}
    takeover.take_over(position.checkpoint, ours)
    return position.proto_id in ours
