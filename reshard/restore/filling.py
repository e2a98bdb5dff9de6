"""Runs the planner's sweeps into host memory, and holds what they read to its checksums."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from reshard.engine import executors
from reshard.engine.checksums import require_intact
from reshard.engine.run import DEFAULT_MEMORY, Resources, Run
from reshard.engine.sinks import MemorySink
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.target import Initializer, SlotSource
from reshard.model.tensor import Tensor
from reshard.plan import seeking
from reshard.plan.build import plan_steps
from reshard.plan.checking import Checker
from reshard.plan.steps import Step
from reshard.plan.sweeps import sweeps_to_cores
from reshard.plan.work import Move
from reshard.restore.decoding import decoding_steps, is_packed

Draw = tuple[Tensor, str]
"""The rows of one table, by its stored name, in one stored tensor."""


class Movers:
    """Fills the variables of one embedding.

    A checksum covers a device's share of a whole stored stack, which may feed several variables.
    So the sums add up from one to the next, and are judged once every table has gone by.
    """

    def __init__(self, stored: Iterable[Table], promised: Iterable[Draw] = ()) -> None:
        """`promised` will be moved before the restore ends. Nothing else is waited for."""
        self._promised = set(promised)
        self._sink = MemorySink()
        self._touched: set[Tensor] = set()
        self._unsummed: dict[Tensor, dict[str, TableLayout]] = {}
        self._partial: set[Tensor] = set()
        """Those that are only part of what a checksum covers, such as a member of an archive."""
        self._checker = Checker()
        for table in stored:
            for tensor in table.tensors.values():
                if not any(chunk.extent.checksum for chunk in tensor.chunks):
                    continue
                if all(map(tensor.fills_extent, tensor.chunks)):
                    self._unsummed.setdefault(tensor, {})[table.name] = table.layout
                else:
                    self._partial.add(tensor)

    def fill(self, moves: Sequence[Move], cores: range | None, memory: int) -> None:
        """Fills these cores of the target, or all."""
        if packed := [move for move in moves if is_packed(move)]:
            self._run(decoding_steps(packed), memory)
        tensors = {move.contents.source for move in moves}
        if steps := self._checker.check(tensor for tensor in self._partial if tensor in tensors):
            self._run(steps, memory)
            require_intact(self._checker.checked, self._sink.read)
        checked = [tensor for tensor in self._unsummed if tensor in tensors]
        left = {(tensor, name) for tensor in checked for name in self._unsummed[tensor]}
        moves = [move for move in moves if not is_packed(move)]
        if cores is not None:
            self._sum(left, memory)
            self._run([sweep for move in moves for sweep in sweeps_to_cores(move, cores)], memory)
        else:
            # Only a move that takes a table's rows in order can add up its checksums.
            summing = {_draw(move): move for move in moves if move.in_order}
            drawn, asked = left.intersection(summing), left.intersection(map(_draw, moves))
            chosen = {summing[draw] for draw in drawn}
            moves = [replace(move, checks=move in chosen) for move in moves]
            self._run([sweep for move in moves for sweep in seeking.sweeps(move)], memory, drawn)
            self._sum(left - drawn - (self._promised - asked), memory)
        self._judge(checked)

    def finish(self, memory: int) -> None:
        """Checks what was left waiting for a variable that never asked."""
        waiting = [tensor for tensor in self._touched if self._unsummed[tensor]]
        self._sum({(tensor, name) for tensor in waiting for name in self._unsummed[tensor]}, memory)
        self._judge(waiting)

    def _sum(self, draws: set[Draw], memory: int) -> None:
        moves = [_reading(tensor, self._unsummed[tensor][name]) for tensor, name in draws]
        sweeps = [replace(s, cores=range(0)) for move in moves for s in seeking.sweeps(move)]
        self._run(sweeps, memory, draws)

    def _run(self, steps: Sequence[Step], memory: int, summed: Iterable[Draw] = ()) -> None:
        distant = any(step.needs().stores for step in steps)
        resources = Resources(min(memory, DEFAULT_MEMORY), executors.default_workers(distant))
        Run(plan_steps(steps, resources.memory, resources.workers), resources, self._sink).execute()
        for tensor, name in summed:
            self._touched.add(tensor)
            del self._unsummed[tensor][name]

    def _judge(self, tensors: Iterable[Tensor]) -> None:
        summed = [tensor for tensor in tensors if not self._unsummed[tensor]]
        require_intact((c.extent for tensor in summed for c in tensor.chunks), self._sink.read)


def _draw(move: Move) -> Draw | None:
    tensor, layout = move.contents.source, move.source_layout
    return (tensor, layout.name) if tensor and layout else None


def _reading(tensor: Tensor, layout: TableLayout) -> Move:
    """A move that only computes checksums, provided that its sweeps write to no core."""
    contents = SlotSource(tensor, tensor.dtype, Initializer("constant"))
    label = f"table {layout.name!r}"
    return Move(label, layout.shape, 0, contents, layout, (), tensor, layout, checks=True)
