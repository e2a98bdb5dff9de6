"""Finds the layouts of stored stacks from the evidence and the user's file. Nothing is guessed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

from reshard.errors import DamagedError, RefusedError
from reshard.layout.stacking import in_listed_order
from reshard.layout.stored_stacks import StoredStacks, place_rows_alike, stack_shapes
from reshard.layout.table import TableLayout
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.model.checkpoint import ReadOptions
from reshard.remarks import Remark
from reshard.remarks.layouts import TYPED_LAYOUTS_IGNORED


class Describer:
    """Describes the embeddings of the checkpoint at `origin`, one call of `layouts` for each."""

    def __init__(self, origin: str, options: ReadOptions) -> None:
        self.notes: list[Remark] = []
        self.used_given_layouts = False
        self._origin, self._options, self._flag = origin, options, options.layouts_flag
        self._embeddings: set[str] = set()
        self._undescribed: list[StoredStacks] = []

    def layouts(self, stacks: StoredStacks) -> list[TableLayout]:
        """Returns the embedding's layouts, or nothing if `obstacles` now asks the user for them."""
        self._embeddings.add(stacks.embedding)
        typed = self.typed(stacks)
        corrects = typed and stacks.corrected_by and stacks.corrected_by(typed)
        if stacks.recorded and not corrects:
            self._check_record(stacks, typed)
            return list(stacks.recorded)
        if not typed:
            self._undescribed.append(stacks)
            return []
        if not (stacks.fits_shapes(typed) and stacks.fits_topology(typed)):
            raise self.misfit(stacks, typed)
        self._check_against_config(stacks, typed)
        self.used_given_layouts = True
        return typed

    def typed(self, stacks: StoredStacks) -> list[TableLayout]:
        """Returns what the user's file says of the embedding, completed by the model's config."""
        options = self._options
        given = options.layouts.get(stacks.embedding) or options.layouts.get("", ())
        if not given and stacks.configured and options.topology:
            given = stacks.configured(options.topology)
            # Other stack names show a wrong topology, so they must reach the check of the shapes.
            return [layout for layout in given if _is_stored(layout, stacks)] or list(given)
        layouts = [_spread(each, stacks.devices) for each in given if _is_stored(each, stacks)]
        return in_listed_order(layouts) if stacks.listed_order else layouts

    def misfit(self, stacks: StoredStacks, typed: Sequence[TableLayout]) -> RefusedError:
        """Returns the error for typed layouts that the stored stacks cannot have."""
        given, stored = stack_shapes(typed), dict(stacks.shapes)
        known = f", from {stacks.devices} devices" if stacks.devices else ""
        if stacks.cores_per_device:
            known += f", with {stacks.cores_per_device} cores per device"
        return RefusedError(
            f"{self._flag} does not fit {stacks.embedding!r} in {self._origin}: it gives the "
            f"stacks {given} on {typed[0].topology}, but "
            f"{stored if stacks.named else list(stored.values())} are stored{known}. "
            "Check the topology and the tables.",
            code="layouts-do-not-fit",
        )

    @property
    def obstacles(self) -> list[str]:
        """The file to fill in. Embeddings that may have one topology share one file."""
        files: dict[tuple[str, ...], list[StoredStacks]] = {}
        for stacks in self._undescribed:
            files.setdefault(self._topology_lines(stacks), []).append(stacks)
        return [self._file_to_fill_in(*entry) for entry in files.items()]

    def _check_record(self, stacks: StoredStacks, typed: Sequence[TableLayout]) -> None:
        recorded, topology = stacks.recorded, self._options.topology
        wrong_devices = stacks.binding and not stacks.fits_topology(recorded)
        if wrong_devices or not stacks.fits_shapes(recorded):
            raise DamagedError(
                f"{self._origin} is damaged: {stacks.recorded_in} does not fit the stacks of "
                f"{stacks.embedding!r}. Use another copy of it."
            )
        if typed:
            differs = not place_rows_alike(typed, recorded)
        else:
            differs = not self._options.layouts and topology not in (None, recorded[0].topology)
        if not differs:
            return
        stored = recorded[0].topology or "no SparseCore"
        if stacks.binding:
            raise RefusedError(
                f"{self._flag} contradicts {stacks.recorded_in} in {self._origin}, by which "
                f"{stacks.embedding!r} was saved on {stored}. Leave the flag out.",
                code="layouts-contradicted",
            )
        self.notes.append(
            TYPED_LAYOUTS_IGNORED(
                flag=self._flag,
                record=stacks.recorded_in,
                path=self._origin,
                embedding=stacks.embedding,
                topology=stored,
            )
        )

    def _check_against_config(self, stacks: StoredStacks, typed: Sequence[TableLayout]) -> None:
        """Refuses typed layouts if the config gives stacks of the same shapes with other rows."""
        if not (stacks.configured and typed[0].topology):
            return
        configured = stacks.configured(typed[0].topology)
        sizes = [sorted(stack_shapes(layouts).values()) for layouts in (configured, typed)]
        if sizes[0] == sizes[1] and not place_rows_alike(configured, typed):
            raise RefusedError(
                f"{self._flag} contradicts the config in {self._origin}, which lists the tables "
                f"of {stacks.embedding!r} with other names, shapes or stacks. Leave only the "
                "topology in it.",
                code="layouts-contradicted",
            )

    def _topology_lines(self, stacks: StoredStacks) -> tuple[str, ...]:
        devices, cores = stacks.devices, stacks.cores_per_device
        if typed := self._options.topology:
            devices, cores = devices or typed.devices, cores or typed.cores_per_device
        if not (devices or cores):
            return ('topology: "SLICE"  # The slice that saved it, such as v5p-8 or v6e-16.',)
        return (
            f"devices: {devices or 'DEVICES'}",
            f"cores_per_device: {cores or 'CORES  # 4 on v5p, 2 on v6e and tpu7x'}",
        )

    def _file_to_fill_in(self, topology: Sequence[str], embeddings: Sequence[StoredStacks]) -> str:
        lines = [
            f"{self._origin}: {stacks.embedding or 'the state dict'!r} holds SparseCore stacks, "
            f"whose rows are not in id order, and {stacks.lack}."
            for stacks in embeddings
        ]
        if self._options.layouts or self._options.topology:
            lines.append(f"{self._flag} lists none of its tables.")
        lines.append(f"Describe the job that wrote them in a file, and pass it with {self._flag}:")
        tables = [line for stacks in embeddings for line in self._table_lines(stacks)]
        more = dict.fromkeys(line for stacks in embeddings for line in stacks.more_lines)
        lines += [f"  {line}" for line in (*topology, *tables, *more)]
        lines += dict.fromkeys(stacks.advice for stacks in embeddings if stacks.advice)
        return "\n".join(lines)

    def _table_lines(self, stacks: StoredStacks) -> list[str]:
        if stacks.configured and not self._options.layouts:
            return []
        owner = f" embedding: {_quoted(stacks.embedding)}" if len(self._embeddings) > 1 else ""
        lines = []
        for stack, shape in stacks.shapes.items():
            lines += [
                f"# A line for each table of this {list(shape)} stack, in the job's order:",
                f'tables {{ table_name: "NAME" stacked_table_name: {_quoted(stack)} '
                f"unsharded_shape: [ROWS, WIDTH]{owner} }}",
            ]
        return lines


def _is_stored(layout: TableLayout, stacks: StoredStacks) -> bool:
    return not stacks.named or layout.stack in stacks.shapes


def _spread(layout: TableLayout, devices: int | None) -> TableLayout:
    """Spreads the cores over the stored devices, if a JAX spec left them all on one device."""
    unknown = layout.topology == Topology(1, layout.cores) and layout.cores > max(CORES_PER_DEVICE)
    if unknown and devices and layout.cores % devices == 0:
        return replace(layout, topology=Topology(devices, layout.cores // devices))
    return layout


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
