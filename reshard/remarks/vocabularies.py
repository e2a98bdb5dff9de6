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
    "model looks them up itself, replace that asset with --asset NAME=FILE. If its program holds "
    "them, it must have been exported with that vocabulary.",
)
VOCABULARIES_DIFFER = warning(
    "stale-vocabulary",
    "{path} has other tokens in {names} than {source} has. If those number the rows of table "
    "{table}, tokens get the wrong vectors. Replace them with --asset NAME=FILE, or move the rows "
    "with --vocab.",
)
ASSET_SHARED = warning(
    "shared-vocabulary",
    "The vocabulary {name!r} changes with table {table}, but {tables} keeps its order. If it goes "
    "by that vocabulary too, it needs the same --vocab.",
)
PREDATES_REFRESH = warning(
    "refresh-out-of-turn",
    "Table {table} seems to be from before the one in {path} got the vocabulary of {file}. If the "
    "model keeps that vocabulary, move the rows to it with --vocab.",
)
