"""A quick, seeded version of tools/fuzz."""

import random
import tracemalloc

import pytest

from tests.support import fuzzing

_EDGES = [b"\0", b"\xff" * 9, b"\x7f", b"-1", b"9" * 19, b"1e999", b"null", b"[]", b"{}", b'""']


def mutated(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        new = rng.choice([rng.randbytes(1), b"%d" % rng.randrange(10), b"", rng.choice(_EDGES)])
        if rng.random() < 0.1:
            new = data[other : other + 30]
        data = data[:at] + new + data[at + rng.choice([len(new), len(new), 0, 1, 20]) :]
    return data


@pytest.mark.slow
def test_no_parser_gives_a_traceback_or_takes_much_memory(tmp_path):
    targets = fuzzing.targets(tmp_path)
    for name, (seed, accepts) in targets.items():
        assert accepts(seed), name
    tracemalloc.start()
    try:
        for name, (seed, accepts) in targets.items():
            rng = random.Random(name)
            outcomes = [accepts(mutated(seed, rng)) for _ in range(40)]
            assert tracemalloc.get_traced_memory()[1] < 32 << 20, name
            assert name == "orbax-step" or not all(outcomes), name
    finally:
        tracemalloc.stop()
