"""One describer weighs what a checkpoint stores against what the user typed."""

import pytest

from reshard.errors import DamagedError, RefusedError
from reshard.formats.describer import Describer
from reshard.layout.file import parse_layouts
from reshard.layout.stored_stacks import StoredStacks, stack_shapes
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.model.checkpoint import ReadOptions

SHAPES = {"user": (150, 5), "item": (100, 8), "zip": (70, 8)}
# These two have equal shapes and different rotations.
SAVED, STALE = (build_stack("s", SHAPES, Topology(*size)) for size in ((8, 2), (4, 4)))


def stored(embedding="e", **facts):
    return StoredStacks(embedding=embedding, shapes=stack_shapes(SAVED), **facts)


def describer(layouts=None, **options):
    typed = {"": layouts} if layouts else {}
    return Describer("ckpt", ReadOptions(layouts=typed, layouts_flag="--layouts", **options))


def test_the_printed_file_describes_every_embedding_once_filled_in():
    asking = describer()
    assert [asking.layouts(stored(name, devices=8)) for name in ("a", 'b"')] == [[], []]
    (message,) = asking.obstacles
    assert "--layouts" in message and "--source-layouts" not in message
    lines = []
    for line in message.partition("--layouts:\n")[2].splitlines():
        if "NAME" not in line:
            lines.append(line.replace("CORES", "2"))
            continue
        for name, shape in SHAPES.items():
            lines.append(line.replace("NAME", name).replace("[ROWS, WIDTH]", str([*shape])))
    told = Describer("ckpt", ReadOptions(layouts=parse_layouts("\n".join(lines).encode(), "f")))
    assert [told.layouts(stored(name, devices=8)) for name in ("a", 'b"')] == [SAVED, SAVED]
    assert told.used_given_layouts and not told.obstacles


@pytest.mark.parametrize("facts", [{"devices": 8}, {"cores_per_device": 2}])
def test_a_stored_count_refutes_another_topology(facts):
    with pytest.raises(RefusedError, match=r"^--layouts does not fit") as refusal:
        describer(STALE).layouts(stored(**facts))
    assert refusal.value.code == "layouts-do-not-fit"


@pytest.mark.parametrize("typed", [{"layouts": STALE}, {"topology": Topology(4, 4)}])
def test_a_record_outweighs_the_typed_file(typed):
    ignoring = describer(**typed)
    assert ignoring.layouts(stored(recorded=SAVED)) == SAVED
    assert [note.code for note in ignoring.notes] == ["typed-layouts-ignored"]
    assert not ignoring.used_given_layouts
    with pytest.raises(RefusedError, match="contradicts") as refusal:
        describer(**typed).layouts(stored(recorded=SAVED, binding=True))
    assert refusal.value.code == "layouts-contradicted"


def test_a_typed_file_may_repeat_the_record():
    agreeing = describer(SAVED)
    assert agreeing.layouts(stored(recorded=SAVED, binding=True)) == SAVED
    assert not agreeing.notes


def test_a_record_that_does_not_fit_is_damage():
    with pytest.raises(DamagedError, match="does not fit"):
        describer().layouts(stored(recorded=build_stack("s", SHAPES, Topology(3, 2))))


def test_a_config_needs_only_the_topology_and_refutes_another_order():
    stacks = stored(configured=lambda topology: build_stack("s", SHAPES, topology))
    assert describer(topology=Topology(8, 2)).layouts(stacks) == SAVED
    reordered = build_stack("s", dict(sorted(SHAPES.items())), Topology(8, 2))
    with pytest.raises(RefusedError, match="contradicts the config"):
        describer(reordered).layouts(stacks)
