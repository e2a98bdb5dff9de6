"""Trained rows in a slot's padding show that typed layouts are wrong."""

import numpy as np
import pytest

from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.tensor import Tensor
from reshard.resolve.padding import check_typed_layouts

SHAPES = {"user": (150, 5), "item": (100, 8), "zip": (70, 8)}
SAVED = Topology(8, 2)


def check(shapes=SHAPES, topology=SAVED, padding=0.1, typed=True, **table):
    """The remarks about a trained stack of SHAPES on SAVED, when it is read with other layouts."""
    true = build_stack("s", SHAPES, SAVED)
    generator = np.random.default_rng(0)
    weights = generator.standard_normal(true[0].stack_shape, np.float32)
    slot = np.full_like(weights, padding)
    for layout in true:
        rows, width = layout.shape
        slot[layout.locate(np.arange(rows)), :width] = 1 + generator.random((rows, 1))
    tensors = {
        "parameters": Tensor.in_memory("table", weights),
        "accumulators": Tensor.in_memory("slot", slot),
    }
    tables = [Table("e", layout, tensors, **table) for layout in build_stack("s", shapes, topology)]
    checkpoint = Checkpoint(
        format="keras", path="m", tables=tables, others={}, files={}, used_given_layouts=typed
    )
    return {remark.code: remark for remark in check_typed_layouts(checkpoint, "--layouts")}


@pytest.mark.parametrize("padding", [0.1, 0, 7, np.nan])
def test_right_layouts_are_only_an_assumption(padding):
    (remark,) = check(padding=padding).values()
    assert (remark.level, remark.code) == ("assumption", "typed-layouts")
    assert "--layouts" in remark.message and "192 rows" in remark.message


@pytest.mark.parametrize(
    ("wrong", "tables"),
    [
        ({"topology": Topology(4, 4)}, ("item", "zip")),
        ({"shapes": SHAPES | {"user": (140, 5)}}, ("user",)),
        ({"shapes": {name: SHAPES[name] for name in ("user", "zip", "item")}}, ("zip",)),
    ],
    ids=["topology", "rows", "order"],
)
def test_wrong_layouts_of_the_same_shape_get_a_warning(wrong, tables):
    remark = check(**wrong)["trained-padding"]
    assert (remark.level, remark.tables) == ("warning", tables)


def test_stored_layouts_are_not_questioned():
    assert not check(topology=Topology(4, 4), typed=False)


def test_a_slot_that_an_optimizer_keeps_elsewhere_is_no_evidence():
    remarks = check(topology=Topology(4, 4), external_slots=frozenset({"accumulators"}))
    assert list(remarks) == ["typed-layouts"] and " 0 rows" in remarks["typed-layouts"].message
