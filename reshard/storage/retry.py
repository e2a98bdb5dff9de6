"""Trying again after a passing fault, with back-off."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

ATTEMPTS = 5
FIRST_DELAY_SECONDS = 0.25

Result = TypeVar("Result")


def retrying(action: Callable[[], Result], fault: type[Exception]) -> Result:
    for attempt in range(ATTEMPTS - 1):
        try:
            return action()
        except fault as error:
            logging.getLogger("reshard").info("Trying again: %s", error)
        # The jitter keeps workers that failed together from returning together.
        time.sleep(FIRST_DELAY_SECONDS * 2**attempt * random.uniform(0.5, 1.5))
    return action()
