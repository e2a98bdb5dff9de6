"""Logical tables as {table: {"parameters" or slot: array}}."""

import numpy as np


def assert_same(actual, expected):
    """Bit for bit."""
    assert {t: sorted(s) for t, s in actual.items()} == {t: sorted(s) for t, s in expected.items()}
    for table, slots in expected.items():
        for slot, cells in slots.items():
            found, bits = actual[table][slot], f"u{cells.itemsize}"
            assert found.dtype == cells.dtype, (table, slot)
            np.testing.assert_array_equal(found.view(bits), cells.view(bits), f"{table}/{slot}")


def load_npz(path):
    values = {}
    with np.load(path) as arrays:
        for key in arrays:
            table, _, slot = key.rpartition("/")
            values.setdefault(table, {})[slot] = arrays[key]
    return values


def read_values(path, **options):
    import reshard

    with reshard.open(path, **options) as checkpoint:
        return {
            name: {"parameters": table[:]} | {slot: view[:] for slot, view in table.slots.items()}
            for name, table in checkpoint.tables.items()
        }
