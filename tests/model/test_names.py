import pytest

from reshard.errors import RefusedError
from reshard.model.names import expand_stars
from reshard.model.steps import step_of

NAMES = ["t_user", "t_item", "zip", "a*b"]


@pytest.mark.parametrize(
    ("pairs", "expanded"),
    [
        ({"t_*": "*"}, {"t_user": "user", "t_item": "item"}),
        ({"t_*": "*", "t_item": "ad"}, {"t_user": "user", "t_item": "ad"}),
        ({"*_u*": "x*.*"}, {"t_user": "xt.ser"}),
        ({"z*": "postcode"}, {"zip": "postcode"}),
        ({"a*b": "c*"}, {"a*b": "c*"}),
        ({"no*": "*"}, {"no*": "*"}),
    ],
)
def test_the_right_side_takes_what_the_left_matched(pairs, expanded):
    assert expand_stars(pairs, NAMES) == expanded


def test_a_star_too_many_is_refused():
    with pytest.raises(RefusedError, match=r"more \*"):
        expand_stars({"t_*": "*_*"}, NAMES)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("m-1000.weights.h5", 1000),
        ("m-7.h5", 7),
        ("ckpt-12", 12),
        ("model.h5", None),
        ("3", 3),
        ("step_2000_epoch_2.keras", 2000),
        ("epoch=2-step=70.ckpt", 70),
        ("step1_ckpt-500", 500),
    ],
)
def test_the_step_in_a_name(name, step):
    assert step_of(f"run/{name}") == step
