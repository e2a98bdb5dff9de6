"""Says what each tensor of one saved file is: dense, a rank's shards, or no table at all."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from reshard.containers.parsing import count, counts, expect, parsing
from reshard.containers.torch.pickled import DTYPE_SIZES, Call, Name, attributes
from reshard.containers.torch.tensors import class_of, extras_of, unwrapped, view_of
from reshard.containers.torch.tree import Tree
from reshard.containers.torch.zip_reader import KIND, Archive
from reshard.conventions.torch_optim import Parameter
from reshard.formats.keyed.record import RECORD
from reshard.model.tensor import Chunk, Tensor

_SHARDED = Name("torch.distributed._shard.sharded_tensor.api", "ShardedTensor")
_SAVE_WHOLE = "Save the whole of it as a plain tensor, or save the model with dcp.save."
# For each of PyTorch's other kinds of tensor: its name, the argument with its shape, and a way out.
_KINDS = {
    "_rebuild_meta_tensor_no_storage": ("meta", 1, "It has no values: save the loaded model."),
    "_rebuild_qtensor": ("quantized", 2, "Save its .dequantize()."),
    "_rebuild_sparse_tensor": ("sparse", None, "Save its .to_dense()."),
    "_rebuild_wrapper_subclass": ("wrapped", 2, _SAVE_WHOLE),
}


@dataclass(frozen=True)
class Sharded:
    """One rank's view of a ShardedTensor."""

    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


@dataclass
class Contents:
    archive: Archive
    tensors: dict[str, Tensor] = field(default_factory=dict)
    sharded: dict[str, Sharded] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why some of `tensors` cannot be tables."""
    parameters: dict[str, Parameter] = field(default_factory=dict)
    rank: int = 0
    ranks: int = 1
    record: str | None = None

    @classmethod
    def of(cls, archive: Archive) -> Contents:
        contents = cls(archive)
        with parsing(archive.path, KIND):
            tree = Tree(archive.load(), archive.path)
            for key, place in tree.places.items():
                contents._add(key, place.record)
            contents.parameters = tree.parameters()
            contents.record = archive.read(RECORD).decode() if RECORD in archive.members else None
        return contents

    def _add(self, key: str, record: Call) -> None:
        subclass, extras = class_of(record), extras_of(record)
        if subclass == _SHARDED:
            self._add_shards(key, record)
            return
        if view := view_of(record, self.archive):
            dtype, chunk = view
            self.tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], chunk.shape, [chunk])
        else:
            kind, shape, advice = _describe(expect(unwrapped(record), Call))
            self.tensors[key] = Tensor(key, subclass.name if subclass else kind, 0, shape, ())
            self._bar(key, f"a {kind} tensor, whose bytes are not its rows. {advice}")
        if subclass:
            name = f"{subclass.module}.{subclass.name}"
            self._bar(key, f"a {name}, which may hold only some of its rows. {_SAVE_WHOLE}")
        elif isinstance(extras, dict) and (
            extras.get("tensor_model_parallel") or "ds_id" in extras
        ):
            self._bar(key, f"one rank's part of a parameter. {_SAVE_WHOLE}")

    def _bar(self, key: str, what: str) -> None:
        self.unreadable[key] = f"{key!r} in {self.archive.path} is {what}"

    def _add_shards(self, key: str, record: Call) -> None:
        while extras_of(record) is None:
            record = expect(record.arguments[0], Call)
        shards, metadata, group = expect(extras_of(record), tuple)[:3]
        self.rank = count(attributes(group)["global_rank"])
        self.ranks = count(attributes(group)["global_world_size"])
        dtype = expect(expect(unwrapped(record), Call).arguments[1], Name).name
        chunks = []
        for shard in map(attributes, expect(shards, list)):
            box, view = attributes(shard["metadata"]), view_of(shard["tensor"], self.archive)
            if view is None or view[0] != dtype:
                self.tensors[key] = Tensor(key, _SHARDED.name, 0, (), ())
                self._bar(key, "sharded, but not as dense tensors. Save it unquantized.")
                return
            if view[1].shape != counts(box["shard_sizes"]):
                raise ValueError(f"a shard of {key!r} has another shape than it claims")
            chunks.append(replace(view[1], start=counts(box["shard_offsets"])))
        self.sharded[key] = Sharded(dtype, _shape(attributes(metadata)["size"]), chunks)


def _describe(call: Call) -> tuple[str, tuple[int, ...], str]:
    special = ("special", 2, "Save a plain, dense copy of it.")
    kind, at, advice = _KINDS.get(call.maker.name, special)
    try:
        sizes = call.arguments[at] if at else expect(call.arguments[1], tuple)[2]
        return kind, _shape(sizes), advice
    except (LookupError, TypeError):
        return kind, (), advice  # Its shape is only a hint, which some rare kinds keep elsewhere.


def _shape(sizes: Any) -> tuple[int, ...]:
    return counts(sizes.arguments[0] if isinstance(sizes, Call) else sizes)
