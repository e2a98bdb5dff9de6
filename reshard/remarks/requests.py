"""Remarks about the request itself: which files it names, its flags and its destination."""

from reshard.remarks.core import assumption, change, warning

LATEST_CHOSEN = warning("latest-chosen", "Using {path}, the latest checkpoint in {folder}.")
UNUSED_FLAG = warning("unused-flag", "{flag} has no effect here: {reason}.")
WOULD_BE_REFUSED = warning("would-be-refused", "A real run would be refused: {refusal}")
BECOMES_LATEST = warning(
    "becomes-latest",
    "{path} is now the latest checkpoint in {folder}, so whatever is given that folder takes it "
    "and not {source}. Move it away if it is only an export.",
)
ROLLED_BACK = change(
    "becomes-latest",
    "{path} is now the latest checkpoint in {folder}, so a job that is given that folder resumes "
    "from it.",
)
NO_CHECKSUM = warning(
    "no-checksum",
    "{size} of {path} have no checksum, so damage there shows only in a comparison with a good "
    "copy.",
)
NO_COUNTERPART = assumption(
    "not-compared", "Only one side stores {tensors}, so that is taken as it is, and not compared."
)
NOT_COMPARED = warning(
    "not-compared", "The formats differ, so only the tables were compared, and not {tensors}."
)
