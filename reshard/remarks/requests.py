"""Remarks about the request itself: which files it names, its flags and its destination."""

from reshard.remarks.core import warning

LATEST_CHOSEN = warning("latest-chosen", "Using {path}, the latest checkpoint in {folder}.")
