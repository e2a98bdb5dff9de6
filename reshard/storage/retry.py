"""How long a request may take, and when to try again after a transient fault."""

import logging
import random

FIRST_DELAY_SECONDS = 0.2
RETRY_SECONDS = 120.0
SILENCE_SECONDS = 60.0


def timeouts() -> tuple[float, float]:
    """Returns the seconds allowed to connect or to send more, and those to receive more."""
    return SILENCE_SECONDS / 3, SILENCE_SECONDS


def longest_delay() -> float:
    return FIRST_DELAY_SECONDS * 64


def back_off(attempt: int, error: Exception) -> float:
    """Notes a failed attempt, counted from 0, and says how long to wait before the next."""
    logging.getLogger("reshard").info("Trying again: %s", error)
    # The jitter keeps workers that failed together from returning together.
    delay = min(FIRST_DELAY_SECONDS * 2.0 ** min(attempt, 32), longest_delay())
    return delay * random.uniform(0.5, 1.5)
