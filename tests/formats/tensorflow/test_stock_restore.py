"""TensorFlow writes each source, and stock TensorFlow restores each result."""

import pytest

import reshard
from tests.support.stock_restore import restore_all
from tests.support.tf_job import OPTIMIZERS, Job
from tests.support.values import assert_same

BASE = Job()
ODD = BASE.but(
    tables={
        "z/x": (61, 8),
        "a.x": (200, 3),
        "embedding": (9, 8),
        "e": (1, 8),
        "[b]é ü": (130, 7),
        "a.Sx": (40, 20),
    }
)
RATES = BASE.but(tables=BASE.tables | {"ad": (55, 8)}, learning_rates={"item": 0.5, "zip": 0.5})


def case(source, target=None, flags=None, **changes):
    return source, (target or source).but(**changes), flags or {}


CASES = {
    **{name: case(BASE.but(optimizer=name), devices=3, cores=2) for name in OPTIMIZERS},
    **{f"{name} serves": case(BASE.but(optimizer=name), devices=None) for name in OPTIMIZERS},
    **{f"to {d}x{k}": case(BASE, devices=d, cores=k) for d in (1, 3, 5, 16) for k in (2, 4)},
    **{f"from {d}x{k}": case(BASE.but(devices=d, cores=k), BASE) for d, k in [(1, 2), (5, 4)]},
    "from 16x2": case(BASE.but(devices=16, cores=2), devices=5),
    "odd names": case(ODD, devices=5, cores=2),
    "odd names serve": case(ODD, devices=None),
    "two learning rates": case(RATES, devices=5),
    "another batch": case(BASE, flags={"batch_size": 50}, devices=3, batch=50),
    "a batch that splits a stack": case(BASE, flags={"batch_size": 2**18}, batch=2**18),
    "a split stack joins again": case(BASE.but(batch=2**18), BASE, {"batch_size": 16}),
    "to no stacking": case(BASE, flags={"no_stacking": True}, devices=3, stacking=False),
    "no stacking carries over": case(BASE.but(stacking=False), devices=5),
    "from no stacking": case(BASE.but(stacking=False), BASE, {"stack": ["user,item,zip"]}),
    "other groups": case(RATES.but(learning_rates={}), RATES, {"stack": ["item,zip"]}),
    "another first feature": case(
        BASE, flags={"first_table": "zip"}, tables=dict(sorted(BASE.tables.items(), reverse=True))
    ),
    "from unsharded": case(
        BASE.but(devices=None, optimizer="adam"),
        flags={"batch_size": 16, "first_table": "user"},
        devices=5,
    ),
    "odd names from unsharded": case(
        ODD.but(devices=None), flags={"batch_size": 16, "first_table": "z/x"}, devices=3
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, restores, saved = tmp_path_factory.mktemp("stock"), {}, {}
    for number, (name, (source, target, flags)) in enumerate(CASES.items()):
        saved[name] = source.save(folder / f"from{number}/ckpt")
        where = {"devices": target.devices, "cores_per_device": target.cores}
        where = where if target.devices else {"to": "unsharded"}
        result = reshard.convert(folder / f"from{number}", f"{folder}/{number}/", **where, **flags)
        restores |= {(name, built): (target, result.destination, built) for built in (False, True)}
    return saved, restore_all(restores, folder)


@pytest.mark.parametrize("built", [False, True], ids=["before build", "after build"])
@pytest.mark.parametrize("name", CASES)
def test_every_row_and_slot_is_restored(outcomes, name, built):
    saved, restored = outcomes
    assert isinstance(restored[name, built], dict), restored[name, built]
    assert_same(restored[name, built], saved[name])
