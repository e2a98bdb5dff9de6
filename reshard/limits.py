"""Bounds far above real use, so that a damaged or hostile file is refused before it costs much."""

from reshard.errors import RefusedError

METADATA_BYTES = 512 << 20
TABLES = 100_000
CORES = 1 << 20
DATA_FILES = 1_000_000
NESTING = 200
ROWS = 1 << 48
WIDTH = 1 << 24
RESULT_BYTES = 1 << 50


def require(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise RefusedError(f"{what}: {amount:,} is over the limit of {limit:,}.")
