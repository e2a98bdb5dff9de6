"""Makes the plan of a conversion, from the stacks and the files that will hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from reshard.model.output import OutputFile
from reshard.model.target import Stack
from reshard.model.tensor import Tensor
from reshard.plan import decoding, scratch_passes, seeking, shuffling, streaming
from reshard.plan.budget import phase_of
from reshard.plan.checking import Checker
from reshard.plan.parts import matrix_tensors
from reshard.plan.scratch_passes import Scratch
from reshard.plan.sweeps import Sweep
from reshard.plan.work import Move, Moves, Phase, Plan

if TYPE_CHECKING:
    from reshard.engine.reader import Reader

_MANY_LANES = 256

Unpacked = Mapping[Tensor, Tensor]
"""For each compressed tensor that an earlier pass decodes, the copy that can be read by range."""


def build_plan(
    stacks: Iterable[Stack],
    files: Sequence[OutputFile],
    scratch_folder: str,
    memory: int,
    workers: int,
    open_reader: Callable[[], Reader],
) -> Plan:
    """Plans the tasks that write the files. It reads no data but the row maps of large tables.

    `scratch_folder` is on the same store as the files, and takes the files of passes in between.
    """
    tensors = matrix_tensors(files)
    moves: Moves = {
        matrix: [
            Move.of(table, matrix.slot, tensors[matrix], layout) for table, layout in stack.members
        ]
        for stack in stacks
        for matrix in stack.matrices
        if matrix.nbytes
    }
    scratch = Scratch(scratch_folder)

    def attempt(unpacked: Unpacked) -> Plan:
        readable = {key: [_from(move, unpacked) for move in group] for key, group in moves.items()}
        passes = list(_passes(readable, files, scratch, memory))
        with open_reader() as reader:
            return _plan_passes(passes, scratch, memory, workers, reader)

    fewest_steps = [
        (move.contents.source, move.widest_stride(move.source_layout.cores))
        for move in _every(moves)
        if move.contents.source and move.source_layout
    ]
    plan = unpacking_where_needed(attempt, fewest_steps, scratch, memory, workers)
    return replace(plan, moves=_every(moves))


def unpacking_where_needed(
    attempt: Callable[[Unpacked], Plan],
    fewest_steps: Iterable[tuple[Tensor, int]],
    scratch: Scratch,
    memory: int,
    workers: int,
) -> Plan:
    """Repeats an attempt at a plan, each time unpacking first what the last one decoded badly."""
    unpack = decoding.unfit_for_decoding(fewest_steps)
    while True:
        scratch.start_over()
        files, unpacked = scratch_passes.unpack(unpack, scratch)
        plan = attempt(unpacked)
        if not (bad := decoding.decoded_badly(plan.phases, memory)):
            break
        unpack += bad
    first = [_phase({}, files, Checker(), scratch, memory, workers, False)] if files else []
    return replace(
        plan,
        phases=[*first, *plan.phases],
        scratch_reasons=list(dict.fromkeys(scratch.reasons)),
    )


def _every(moves: Moves) -> list[Move]:
    return [move for group in moves.values() for move in group]


def _from(move: Move, unpacked: Unpacked) -> Move:
    source = move.contents.source
    if source is None or source not in unpacked:
        return move
    return replace(move, contents=replace(move.contents, source=unpacked[source]))


def _passes(
    moves: Moves, files: Sequence[OutputFile], scratch: Scratch, memory: int, depth: int = 0
) -> Iterator[tuple[Moves, Sequence[OutputFile]]]:
    """Yields the moves into any layouts in between, and last the moves that write the files."""
    classes = streaming.core_classes(moves, files, memory) if scratch.distant else {}
    detour = scratch_passes.detour(moves, classes, scratch, f"relay{depth}", memory)
    if detour.first:
        yield from _passes(detour.first, detour.files, scratch, memory, depth + 1)
    yield detour.second, files


def _plan_passes(
    passes: Sequence[tuple[Moves, Sequence[OutputFile]]],
    scratch: Scratch,
    memory: int,
    workers: int,
    reader: Reader,
) -> Plan:
    checker = Checker()
    phases: list[Phase] = []
    claimed, scattered = checker.claim_stacks(
        (move.contents.source, move.source_layout, bool(move.lookups))
        for moves, _ in passes
        for move in _every(moves)
        if move.contents.source and move.source_layout
    )
    for moves, files in passes:
        checking = {
            matrix: [replace(move, checks=move.contents.source in claimed) for move in group]
            for matrix, group in moves.items()
        }
        is_last = len(phases) == len(passes) - 1
        phases.append(_phase(checking, files, checker, scratch, memory, workers, is_last))
    first, phases = shuffling.with_shuffles(phases, scattered, scratch, memory, workers, reader)
    return Plan([*first, *phases], [*checker.checked, *scratch.extents])


def _phase(
    moves: Moves,
    files: Sequence[OutputFile],
    checker: Checker,
    scratch: Scratch,
    memory: int,
    workers: int,
    is_last: bool,
) -> Phase:
    if scratch.distant:
        tasks = streaming.tasks(moves, files, checker, memory)
    else:
        tasks = seeking.tasks(moves, files, checker)
    sweeps = [step for task in tasks for step in task.steps if isinstance(step, Sweep)]
    scatters = any(s.move.target_layout.cores // s.stride > _MANY_LANES for s in sweeps)
    read = (t for move in _every(moves) for t in (move.contents.source, *move.lookups) if t)
    checks = checker.check(read, (extent for file in files for extent in file.also_checked))
    phase = phase_of([*tasks, *seeking.pack(checks)], memory, workers, files, not is_last)
    return replace(phase, scatters=scatters)
