"""From stacks and the files that will hold them to a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reshard import storage
from reshard.model.output import OutputFile
from reshard.model.target import Stack
from reshard.model.tensor import Extent, Tensor
from reshard.plan import scratch_passes, seeking, streaming
from reshard.plan.parts import Checker, matrix_tensors
from reshard.plan.work import Move, Moves, Phase, Plan, Put


def build_plan(
    stacks: Iterable[Stack], files: Sequence[OutputFile], scratch: str, memory: int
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
    sources = (move.contents.source for move in direct)
    unpacking, unpacked = unpack_plan(filter(None, sources), scratch, memory)
    moves = {matrix: [_from(move, unpacked) for move in group] for matrix, group in moves.items()}
    return Plan([*unpacking.phases, *_route(moves, files, scratch, memory, depth=0)], direct)


def unpack_plan(
    tensors: Iterable[Tensor], scratch: str, memory: int
) -> tuple[Plan, dict[Tensor, Tensor]]:
    """Decodes the packed ones among the tensors, and says where each can then be read by range."""
    files, unpacked = scratch_passes.unpack(tensors, scratch)
    return Plan([_phase({}, files, memory, scratch=True)] if files else []), unpacked


def _from(move: Move, unpacked: Mapping[Tensor, Tensor]) -> Move:
    source = move.contents.source
    if source is None or source not in unpacked:
        return move
    return replace(move, contents=replace(move.contents, source=unpacked[source]))


def check_plan(tensors: Iterable[Tensor]) -> Plan:
    """Reads every stored byte that anything vouches for."""
    checker = Checker()
    steps = checker.check(chunk.extent for tensor in tensors for chunk in tensor.chunks)
    return Plan([Phase((), seeking.pack(steps), checker.checked)])


def _route(
    moves: Moves, files: Sequence[OutputFile], scratch: str, memory: int, depth: int
) -> list[Phase]:
    seekable = storage.store_for(scratch).seekable
    classes = {} if seekable else streaming.core_classes(moves, files, memory)
    earlier_moves, earlier_files, moves = scratch_passes.detour(
        moves, classes, f"{scratch}/relay{depth}"
    )
    earlier = (
        _route(earlier_moves, earlier_files, scratch, memory, depth + 1) if earlier_moves else []
    )
    return [*earlier, _phase(moves, files, memory, scratch=depth > 0)]


def _phase(moves: Moves, files: Sequence[OutputFile], memory: int, scratch: bool) -> Phase:
    checker = Checker()
    every_move = [move for group in moves.values() for move in group]
    inline = {tensor for tensor in _swept_once(every_move) if checker.claim_whole(tensor)}
    moves = {
        matrix: [replace(move, checks=move.contents.source in inline) for move in group]
        for matrix, group in moves.items()
    }
    trailers: list[Put] = []
    if files and not storage.store_for(files[0].path).seekable:
        tasks = streaming.tasks(moves, files, checker, memory)
    else:
        tasks, trailers = seeking.tasks(moves, files, checker)
    tasks += seeking.pack(checker.check(_extents_read(every_move)))
    return Phase(files, tasks, checker.checked, trailers, scratch)


def _swept_once(moves: Sequence[Move]) -> list[Tensor]:
    """The source tensors of which the moves pass over every row, and over none twice."""
    depths: Counter[Tensor] = Counter()
    seen, spoiled = set(), set()
    for move in moves:
        tensor, layout = move.contents.source, move.in_order
        if tensor is None:
            continue
        if layout is None or (tensor, layout.name) in seen:
            spoiled.add(tensor)
        else:
            seen.add((tensor, layout.name))
            depths[tensor] += layout.padded_shape[0]
    return [t for t, rows in depths.items() if rows == t.shape[0] and t not in spoiled]


def _extents_read(moves: Sequence[Move]) -> list[Extent]:
    tensors = dict.fromkeys(t for m in moves for t in (m.contents.source, *m.lookups) if t)
    return [chunk.extent for tensor in tensors for chunk in tensor.chunks]
