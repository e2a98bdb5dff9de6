"""`dcp.load` with a planner that leaves the tables to us, and everything else to PyTorch."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from typing_extensions import Unpack

from reshard import storage
from reshard.adapter.keywords import RestoreKeywords, naming_keywords, restore_request
from reshard.adapter.torchrec.filling import Filler
from reshard.adapter.torchrec.tables import (
    LiveCollection,
    find_collections,
    is_on_host,
    local_parts,
)
from reshard.errors import RefusedError, ReshardError, listing
from reshard.formats.dcp.reader import DcpCheckpoint
from reshard.resolve.request import Request
from reshard.restore.restoration import Restored, read_source
from reshard.storage import PathLike


@naming_keywords(RestoreKeywords)
def load(
    state: dict[str, Any],
    path: PathLike,
    model: Any,
    *,
    process_group: Any = None,
    allow_partial_load: bool = False,
    **keywords: Unpack[RestoreKeywords],
) -> Restored:
    """Takes the place of `dcp.load(state, checkpoint_id=path)`, on any topology.

    Every rank calls it, and reads only the rows that it needs.

    Args:
        state: What the job would give `dcp.load`: the model's and the optimizers' state dicts.
        path: A distributed checkpoint, or a folder of them, of a job on SparseCore or off it.
        model: A module that has all the job's collections. They are filled in place.
        process_group: As in `dcp.load`.
        allow_partial_load: As in DefaultLoadPlanner.

    The other keywords are those of `reshard.restore_tables`.
    """
    request = restore_request(keywords)
    source = read_source(path, request)
    if not isinstance(source, DcpCheckpoint):
        raise RefusedError(
            f"{source.path} is in the {source.format} format, which has no state dict to load. "
            "reshard.restore_tables(model, path) takes its tables."
        )
    planner = _Planner(find_collections(model), source, request, allow_partial_load)
    try:
        dcp.load(state, checkpoint_id=source.path, planner=planner, process_group=process_group)
    except dcp.CheckpointException as failure:
        # PyTorch hands every rank the failures of all, so they all raise the same.
        for error, _ in failure.failures.values():
            if isinstance(error, ReshardError):
                raise error from None
        raise
    return planner.report


class _Planner(dcp.DefaultLoadPlanner):  # type: ignore[misc]
    report: Restored

    def __init__(
        self,
        collections: Sequence[LiveCollection],
        source: DcpCheckpoint,
        request: Request,
        allow_partial_load: bool,
    ) -> None:
        super().__init__(allow_partial_load=allow_partial_load)
        self._collections, self._source, self._request = collections, source, request
        self._new_rates: dict[str, Any] = {}

    def create_local_plan(self) -> Any:
        ours = {key for collection in self._collections for key in collection.keys}
        rowwise = {key for collection in self._collections for key in collection.rowwise_keys}
        rest = {
            key: value
            for key, value in self.state_dict.items()
            if ours.isdisjoint(_endings(key))
            # Row-wise state that the reader could not give to a table is loaded by its key.
            and (rowwise.isdisjoint(_endings(key)) or key in self._source.others)
        }
        self._require_all_given(rest)
        for key in rest.keys() - self._source.tensors.keys():
            if self._is_rate(key):
                self._new_rates[key] = rest.pop(key)
        self._filler = Filler(self._collections, self._source, self._request, rest)
        restoration = self._filler.restoration
        taken = restoration.followers.keys() | restoration.withheld
        taken |= {key for key in rest if not self._filler.settled.isdisjoint(_endings(key))}
        rest = {key: value for key, value in rest.items() if key not in taken}
        return create_default_local_load_plan(rest, self.metadata, not self.allow_partial_load)

    def finish_plan(self, new_plan: Any) -> Any:
        """Fills the tables. PyTorch calls this only if no rank has refused its plan."""
        self.report = self._filler.run()
        for key, tensor in self._new_rates.items():
            if (rate := self._stored_rate(key)) is not None:
                tensor.detach().fill_(rate)
        return new_plan

    def _require_all_given(self, rest: dict[str, Any]) -> None:
        """Raises if PyTorch would load a stack as it lies, or a table's copy would go unfilled."""
        stacked = {
            tensor.key
            for collection in self._source.collections.values()
            for tensor in collection.tensors
            if tensor.shape
        }
        tables = (table for collection in self._collections for table in collection.tables.values())
        live = {_address(cells) for table in tables for cells in table.local_cells()}
        strays = [key for key in rest if key in stacked]
        for key in self.state_dict.keys() - rest.keys():
            if any(_address(cells) not in live for _, cells in local_parts(self.state_dict[key])):
                strays.append(key)
        if strays:
            raise RefusedError(
                f"The state dict's {listing(sorted(strays))} are not the tensors of a collection "
                "of `model`. Give a module that has every collection, and state dicts that are "
                "not copies."
            )

    def _is_rate(self, key: str) -> bool:
        stacks = (c.module.learning_rates for c in self._collections if c.on_sparsecore)
        words = key.split(".")
        return words[-2:-1] == ["learning_rates"] and any(words[-1] in rates for rates in stacks)

    def _stored_rate(self, key: str) -> float | None:
        """Returns a stored learning rate of the same collection, for a stack with a new name."""
        stored = self._source.collections.get(".".join(key.split(".")[:-2]))
        rates = [r for r in stored.rates.values() if r.dtype == "float32"] if stored else []
        for chunk in (chunk for rate in rates for chunk in rate.chunks):
            extent = chunk.extent
            data = storage.read_range(extent.file_name, extent.offset + chunk.skip, 4)
            return float(struct.unpack("<f", data)[0])
        return None


def _endings(key: str) -> Iterator[str]:
    words = key.split(".")
    return (".".join(words[start:]) for start in range(len(words)))


def _address(cells: Any) -> object:
    """Returns what identifies a tensor's memory. A TPU's has no address, so its device must do."""
    return cells.data_ptr() if is_on_host(cells) or cells.is_cuda else cells.device
