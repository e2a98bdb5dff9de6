"""Remarks about interrupted runs."""

from reshard.remarks.core import warning

OTHER_RUN_UNFINISHED = warning("other-run-unfinished", "This run starts from nothing. {account}")
