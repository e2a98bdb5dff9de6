"""Stacks in bare files, made and read with NumPy alone, from the definition of a layout."""

import itertools

import numpy as np
from fastcrc import crc32

from reshard import storage
from reshard.compare.checkpoints import Expected, compare
from reshard.engine.reader import Reader
from reshard.engine.run import Execution, Resources
from reshard.engine.sinks import FileSink
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.output import OutputFile, Rows
from reshard.model.target import EditedTable, Initializer, SlotSource, Stack
from reshard.model.tensor import Checksum, Chunk, Extent, Packed, Tensor
from reshard.plan.build import build_plan
from reshard.storage import local
from reshard.units import MIB

PADDING = -1.0
NEW_ROWS = Initializer("truncated_normal", 0.5, seed=7)


def distinct_values(shapes):
    ends = itertools.accumulate(rows * width for rows, width in shapes.values())
    return {
        name: np.arange(end - rows * width, end, dtype=np.float32).reshape(rows, width) + 1
        for (name, (rows, width)), end in zip(shapes.items(), ends, strict=True)
    }


def random_layouts(rng, shapes, cores=None):
    cores = cores or rng.choice([1, 2, 3, 5, 6, 8, 12, 48]) * rng.choice([1, 2, 4])
    width = max(width for _, width in shapes.values()) + rng.choice([0, 0, 8])
    # Tables that stay neighbours are moved in batches.
    names = rng.choice([sorted(shapes), rng.sample(sorted(shapes), len(shapes))])
    depths = [-(-shapes[name][0] // cores) + rng.choice([0, 0, 1, 9]) for name in names]
    return [
        TableLayout(
            *(name, "s", Topology(cores, 1), shapes[name], (depths[i] * cores, width), sum(depths)),
            offset=sum(depths[:i]),
            rotation=rng.randrange(2 * cores),
        )
        for i, name in enumerate(names)
    ]


def stacked(layouts, values, width=None):
    rows, padded_width = layouts[0].stack_shape
    stack = np.full((rows, width or padded_width), PADDING, values[layouts[0].name].dtype)
    for layout in layouts:
        cells, ids = values[layout.name], np.arange(layout.shape[0])
        core = (ids + layout.rotation) % layout.cores
        places = core * layout.stack_rows_per_core + layout.offset + ids // layout.cores
        stack[places, : cells.shape[1]] = cells
    return stack


def stored_tensor(path, stack):
    """Writes the stack in three chunks, each with its checksum, that end in mid-core."""
    stack.tofile(path)
    chunks, cuts = [], [len(stack) * third // 3 for third in range(4)]
    for top, bottom in itertools.pairwise(cuts):
        part = stack[top:bottom]
        checksum = Checksum("crc32c", crc32.iscsi(part.tobytes()))
        extent = Extent(str(path), top * stack[0].nbytes, part.nbytes, checksum)
        chunks.append(Chunk((top, 0), part.shape, extent))
    return Tensor.of("s", stack.dtype.name, stack.itemsize, stack.shape, chunks)


class Counted(Packed):
    """A chunk that can only be read from the front, and counts the bytes that it has given."""

    def __init__(self, name, data):
        self.name, self.data, self.decoded = name, data, 0

    def blocks(self):
        for start in range(0, len(self.data), 3000):
            self.decoded += len(block := self.data[start : start + 3000])
            yield block


def compressed_tensor(path, stack, chunks):
    parts, found = np.array_split(stack, chunks), []
    for part, top in zip(parts, itertools.accumulate(map(len, parts), initial=0), strict=False):
        extent = Extent(Counted(f"{path}/{top}", part.tobytes()), 0, part.nbytes)
        found.append(Chunk((top, 0), part.shape, extent))
    return Tensor.of("s", stack.dtype.name, stack.itemsize, stack.shape, found)


def times_decoded(source):
    """How often the source's bytes have been decoded since the last call."""
    chunks = [chunk.extent.file for chunk in source.tables[0].tensors[PARAMETERS].chunks]
    times = sum(chunk.decoded for chunk in chunks) / sum(len(chunk.data) for chunk in chunks)
    for chunk in chunks:
        chunk.decoded = 0
    return times


def checkpoint(path, layouts, values, compressed_chunks=0):
    stack = stacked(layouts, values)
    if compressed_chunks:
        tensor = compressed_tensor(path, stack, compressed_chunks)
    else:
        tensor = stored_tensor(path, stack)
    tables = [Table("e", layout, {PARAMETERS: tensor}) for layout in layouts]
    return Checkpoint(format="bare", path=str(path), tables=tables, others={}, files={})


def edited(table, shape=None, row_map=None, **contents):
    """The table with another shape, a row map, or other fields of its SlotSource."""
    shape = shape or table.shape
    fields = {"source": table.tensors[PARAMETERS], "dtype": "float32", "padding": PADDING}
    source = SlotSource(new_rows=NEW_ROWS, **fields | contents)
    kept = min(shape[0], table.shape[0]) if row_map is None else len(row_map)
    lookup = None if row_map is None else Tensor.in_memory("map", row_map)
    return EditedTable("e", table.name, shape, table, kept, {PARAMETERS: source}, lookup)


def plan_into(paths, tables, layouts, memory=128 * MIB, workers=1, bands=1):
    """Each path gets an equal share of the cores. With `bands`, each core is cut over so many."""
    by_name = {table.name: table for table in tables}
    stack = Stack("e", [(by_name[layout.name], layout) for layout in layouts])
    (matrix,) = stack.matrices
    depth = matrix.shape[0] * bands // len(paths)
    cuts = [i // bands * depth + depth * (i % bands) // bands for i in range(len(paths) + 1)]
    files = [
        OutputFile(str(path), [Rows(matrix, top, bottom)], "crc32c")
        for path, (top, bottom) in zip(paths, itertools.pairwise(cuts), strict=True)
    ]
    return build_plan([stack], files, f"{paths[0]}-scratch", memory, workers, Reader)


def move(path, tables, layouts, memory=128 * MIB, workers=1):
    """Has the engine write the stack to `path`, and gives the run."""
    plan = plan_into([path], tables, layouts, memory, workers)
    return execute(plan, memory, workers)


def execute(plan, memory, workers=1):
    for file in (file for phase in plan.phases for file in phase.files):
        if storage.store_for(file.path).seekable:
            local.create(file.path, file.size)
    run = Execution(plan, Resources(memory, workers), FileSink())
    run.execute()
    return run


def verify(source, tables, result, memory=128 * MIB, workers=1):
    expected = Expected(path=source.path, tables=tables, followers=(), others=None, left_behind=())
    return compare([source, result], expected, result, Resources(memory, workers))
