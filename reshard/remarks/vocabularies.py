"""Remarks about vocabularies, and about edits that may have been made before."""

from reshard.remarks.core import change, warning

FIRST_TOKENS = change(
    "first-tokens",
    "The first tokens of table {table} that are kept: {kept}; new: {new}; dropped: {dropped}.",
)
NO_TOKEN_KEPT = warning(
    "few-rows-kept", "No token of table {table} keeps its row. Check its vocabularies."
)
ROW_MAP_AGAIN = warning(
    "edit-repeats",
    "Table {table} of {path} has had this very row map already, so its rows may be mapped twice.",
)
OUT_OF_TURN = warning(
    "refresh-out-of-turn",
    "Table {table} was refreshed at step {step}, from an OLD that does not fit {path}, whose "
    "vocabulary began after step {served_step}. The checkpoint or the vocabulary files may be left "
    "from an earlier run, and tokens would then have the wrong rows.",
)
ASSET_REPLACED = change("asset-replaced", "Replaced the asset {name!r} with {file}.")
ASSET_NOT_FOUND = warning(
    "stale-vocabulary",
    "Table {table} is in the vocabulary of {file}, and no asset of {path} has those tokens. If the "
    "model looks them up itself, replace that asset with --asset NAME=FILE, or export it again.",
)
ASSET_SHARED = warning(
    "shared-vocabulary",
    "The asset {name!r} is replaced, but {tables}, with as many rows as table {table} had, keeps "
    "its order. If it goes by that vocabulary too, give it the same --vocab.",
)
