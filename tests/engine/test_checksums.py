import random
import zlib
from itertools import pairwise

import pytest
from fastcrc import crc32

from reshard.engine.checksums import Ledger, Tally
from reshard.model.tensor import Checksum, Extent


@pytest.mark.parametrize(("algorithm", "whole"), [("crc32c", crc32.iscsi), ("crc32", zlib.crc32)])
def test_pieces_add_up_in_any_order(algorithm, whole):
    rng = random.Random(0)
    data = memoryview(rng.randbytes(300_000))
    extent, cuts = (
        Extent("file", 7, len(data), Checksum(algorithm)),
        rng.sample(range(300_000), 200),
    )
    edges = sorted({0, *cuts, len(data)})
    pieces, tallies = rng.sample(list(pairwise(edges)), 200), [Tally(), Tally()]
    for start, stop in pieces:
        rng.choice(tallies).add(extent, start, data[start:stop])
    ledger = Ledger()
    for tally in tallies:
        ledger.merge(tally.settle().shares())
    with pytest.raises(AssertionError, match="bytes were handled"):
        ledger.total(extent)
    (start, stop), last = ({*pairwise(edges)} - {*pieces}).pop(), Tally()
    last.add(extent, start, data[start:stop])
    ledger.merge(last.settle().shares())
    assert ledger.total(extent) == whole(data)
