"""The tables of Google's DLRM, as MLPerf trains it on the Criteo data: 209 GB with Adagrad."""

WIDTH = 128
_ROWS = (
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152),
    *(12_973, 108, 36),
)
BYTES = sum(_ROWS) * WIDTH * 8
_SMALL_ROWS = 100_000


def shapes(size: float = BYTES) -> dict[str, tuple[int, int]]:
    """Only the large tables shrink to reach about `size` bytes, so the small ones stay awkward."""
    rows = [n if n < _SMALL_ROWS else max(1, round(n * size / BYTES)) for n in _ROWS]
    return {f"t{index:02}": (count, WIDTH) for index, count in enumerate(rows)}
