"""Trying again after a passing fault, with back-off."""

from __future__ import annotations

import logging
import random

FIRST_DELAY_SECONDS = 0.2


def back_off(attempt: int, error: Exception) -> float:
    """Notes a failed attempt, counted from 0, and says how long to wait before the next."""
    logging.getLogger("reshard").info("Trying again: %s", error)
    # The jitter keeps workers that failed together from returning together.
    return FIRST_DELAY_SECONDS * 2.0**attempt * random.uniform(0.5, 1.5)
