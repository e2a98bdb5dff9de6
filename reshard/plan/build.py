"""From stacks and the files that will hold them to a plan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reshard import storage
from reshard.model.output import OutputFile
from reshard.model.target import Stack
from reshard.model.tensor import Extent, Tensor
from reshard.plan import scratch_passes, seeking, streaming
from reshard.plan.budget import share_memory
from reshard.plan.checking import Checker
from reshard.plan.parts import matrix_tensors
from reshard.plan.steps import Put, Step
from reshard.plan.sweeps import Sweep
from reshard.plan.work import Move, Moves, Phase, Plan

_MANY_LANES = 256


def build_plan(
    stacks: Iterable[Stack], files: Sequence[OutputFile], scratch: str, memory: int, workers: int
) -> Plan:
    """`scratch` is a folder on the same store as the files, for passes in between."""
    tensors = matrix_tensors(files)
    moves: Moves = {
        matrix: [Move.of(table, matrix.slot, tensors[matrix], at) for table, at in stack.members]
        for stack in stacks
        for matrix in stack.matrices
        if matrix.nbytes
    }
    direct = [move for group in moves.values() for move in group]
    sources = filter(None, (move.contents.source for move in direct))
    unpacking, unpacked = unpack_plan(sources, scratch, memory, workers)
    moves = {matrix: [_from(move, unpacked) for move in group] for matrix, group in moves.items()}
    return Plan([*unpacking.phases, *_route(moves, files, scratch, memory, workers)], direct)


def unpack_plan(
    tensors: Iterable[Tensor], scratch: str, memory: int, workers: int
) -> tuple[Plan, dict[Tensor, Tensor]]:
    """Decodes the packed ones among the tensors, and says where each can then be read by range."""
    files, unpacked = scratch_passes.unpack(tensors, scratch)
    return Plan([_phase({}, files, memory, workers, scratch=True)] if files else []), unpacked


def plan_steps(
    steps: Sequence[Step], memory: int, workers: int, checked: Sequence[Extent] = ()
) -> Plan:
    """A plan that writes no file. The steps add up the checksums of `checked` as they read."""
    tasks, workers = share_memory(seeking.pack(steps), memory, workers)
    return Plan([Phase((), tasks, workers, checked)])


def _from(move: Move, unpacked: Mapping[Tensor, Tensor]) -> Move:
    source = move.contents.source
    if source is None or source not in unpacked:
        return move
    return replace(move, contents=replace(move.contents, source=unpacked[source]))


def _route(
    moves: Moves,
    files: Sequence[OutputFile],
    scratch: str,
    memory: int,
    workers: int,
    depth: int = 0,
) -> list[Phase]:
    """The phase that writes the files, after any passes through scratch files that it needs."""
    seekable = storage.store_for(scratch).seekable
    classes = {} if seekable else streaming.core_classes(moves, files, memory)
    detour = scratch_passes.detour(moves, classes, f"{scratch}/relay{depth}", memory)
    earlier = []
    if detour.first:
        earlier = _route(detour.first, detour.files, scratch, memory, workers, depth + 1)
    return [*earlier, _phase(detour.second, files, memory, workers, scratch=depth > 0)]


def _phase(
    moves: Moves, files: Sequence[OutputFile], memory: int, workers: int, scratch: bool
) -> Phase:
    checker = Checker()
    every_move = [move for group in moves.values() for move in group]
    passes = [(move.contents.source, move.in_order) for move in every_move if move.contents.source]
    claimed = checker.claim_stacks(passes)
    moves = {
        matrix: [replace(move, checks=move.contents.source in claimed) for move in group]
        for matrix, group in moves.items()
    }
    trailers: list[Put] = []
    if files and not storage.store_for(files[0].path).seekable:
        tasks = streaming.tasks(moves, files, checker, memory)
    else:
        tasks, trailers = seeking.tasks(moves, files, checker)
    sweeps = [step for task in tasks for step in task.steps if isinstance(step, Sweep)]
    scatters = any(s.move.target_layout.cores // s.stride > _MANY_LANES for s in sweeps)
    read = (t for move in every_move for t in (move.contents.source, *move.lookups) if t)
    checks = checker.check(read, (extent for file in files for extent in file.also_checked))
    tasks, workers = share_memory([*tasks, *seeking.pack(checks)], memory, workers)
    return Phase(files, tasks, workers, checker.checked, trailers, scratch, scatters)
