"""Makes a row map from two vocabularies, so that each row follows its token.

Tokens match only if they are equal. Where something about the files keeps tokens apart that are
surely meant to match, such as counts or stray spaces, the files are refused.
"""

from __future__ import annotations

import itertools
import shlex
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from reshard.errors import RefusedError
from reshard.model.checkpoint import Table
from reshard.model.tensor import Array, Tensor
from reshard.remarks import Listed, Remark, vocabularies
from reshard.vocabulary.files import LINES, Vocabulary
from reshard.vocabulary.index import Index, hash_tokens

_SHOWN_TOKENS = 3
_LONGEST_SHOWN = 40
_MOST_USUAL_RESERVED = 4
EXACTLY = "--vocab-format lines takes every line just as it is."
_SUSPECT_EDGES = (
    b"\n ",
    b"\n\t",
    b'\n"',
    "\n\ufeff".encode(),
    b" \n",
    b"\t\n",
    b'"\n',
    b",\n",
    b";\n",
    "\xa0\n".encode(),
)


@dataclass(frozen=True, eq=False)
class Refresh:
    """What `--vocab` asks for one table."""

    old: Vocabulary
    new: Vocabulary
    reserved: int | None
    """The rows before the first token."""
    format_is_given: bool = False
    """If so, the user has vouched for every line."""
    flag: str = "--vocab"

    @cached_property
    def digests(self) -> tuple[str, str]:
        return self.old.digest(), self.new.digest()


def map_vocabulary(table: Table, refresh: Refresh) -> tuple[Tensor, list[Remark]]:
    """Returns the table's row map, and remarks that show what it does to the tokens."""
    require_lines(refresh)
    new_count, index = count_distinct(refresh.new), index_of(refresh.old)
    rows, before = table.shape[0], refresh.reserved or 0
    after = spare_rows(table.name, rows, refresh, refresh.old, index.count)
    row_map: Array = np.empty(before + new_count + after, np.int32 if rows < 1 << 31 else np.int64)
    lines, old_count = row_map[before : before + new_count], index.count
    _look_up(refresh.new, index, lines)
    del index
    remarks = _judge(table.name, refresh, lines, old_count)
    np.add(lines, before, out=lines, where=lines >= 0)
    row_map[:before] = np.arange(before)
    row_map[before + new_count :] = np.arange(rows - after, rows)
    return Tensor.in_memory(f"the vocabulary {refresh.new.name}", row_map), remarks


def match_tokens(table: str, refresh: Refresh) -> tuple[Array, list[Remark]]:
    """Returns the old line of each new token, or -1, and remarks on them."""
    require_lines(refresh)
    lines, index = np.empty(count_distinct(refresh.new), np.int64), index_of(refresh.old)
    _look_up(refresh.new, index, lines)
    return lines, _judge(table, refresh, lines, index.count)


def require_lines(refresh: Refresh) -> None:
    """Refuses a file that is JSON, unless the user has vouched for its lines."""
    for each in () if refresh.format_is_given else (refresh.old, refresh.new):
        if each.is_json:
            row_map = ", or give the ids themselves with --row-map"
            advice = row_map if refresh.flag == "--vocab" else ""
            raise RefusedError(
                f"{refresh.flag}: {each.name} is JSON. Write its tokens to a file, one on each "
                f"line and in the order of their ids{advice}.",
                code="vocabulary-format",
            )


def _judge(table: str, refresh: Refresh, lines: Array, old_count: int) -> list[Remark]:
    """Refuses tokens that only just fail to match, and describes what becomes of the others."""
    is_dropped = np.ones(old_count + 1, bool)
    is_dropped[lines] = False
    is_dropped = is_dropped[:-1]  # The last entry took the -1 of the new tokens.
    if not refresh.format_is_given:
        _require_no_near_misses(refresh, lines, is_dropped)
    return _describe(table, refresh, lines, is_dropped)


def index_of(vocabulary: Vocabulary) -> Index:
    """Returns the index of a vocabulary. Refuses one that has no token, or one twice."""
    index = Index(vocabulary.blocks())
    if not index.count:
        raise RefusedError(f"{vocabulary.name} has no tokens.")
    if index.repeat:
        (token,), (first, again) = vocabulary.tokens_at(index.repeat[:1]), index.repeat
        raise RefusedError(
            f"{vocabulary.name} has the token {token[:100]!r} on line {first + 1:,} and again on "
            f"line {again + 1:,}, so its row is not known.",
            code="repeated-token",
        )
    return index


def count_distinct(vocabulary: Vocabulary) -> int:
    """Returns the number of tokens, and refuses as `index_of` does, in less time and memory."""
    collected = bytearray()
    for block in vocabulary.blocks():
        collected += hash_tokens(block)[0].data
    hashes = np.frombuffer(collected, np.uint64)
    hashes.sort()
    if len(hashes) and not (hashes[1:] == hashes[:-1]).any():
        return len(hashes)
    del hashes, collected
    return index_of(vocabulary).count


def _look_up(vocabulary: Vocabulary, index: Index, lines: Array) -> None:
    filled = 0
    for found in map(index.lines_of, vocabulary.blocks()):
        lines[filled : filled + len(found)] = found
        filled += len(found)


def _require_no_near_misses(refresh: Refresh, lines: Array, is_dropped: Array) -> None:
    """Refuses where a new token would be a dropped one, if the files were read another way."""
    old, new = refresh.old, refresh.new
    if lines.min() >= 0 and not is_dropped.any():
        return
    formats = [[*each.formats_with_counts(), LINES] for each in (old, new)]
    for pair in list(itertools.product(*formats))[:-1]:
        try:
            miss = _near_miss(
                replace(old, format=pair[0]), replace(new, format=pair[1]), lines, is_dropped
            )
        except RefusedError:
            continue  # Some later line has no count.
        if miss:
            before, after = old.tokens_at(miss[:1])[0], new.tokens_at(miss[1:])[0]
            raise RefusedError(
                f"{refresh.flag}: the lines have counts, which keep {before[:100]!r} in "
                f"{old.name} from matching {after[:100]!r} in {new.name}. Say so with "
                f"--vocab-format {','.join(dict.fromkeys(pair))}. If the numbers are parts of the "
                f"tokens, {EXACTLY}",
                code="vocabulary-format",
            )
    oddities = [_oddities(old), _oddities(new)]
    if any(padded for padded, _ in oddities) and (
        miss := _near_miss(
            replace(old, trimmed=True), replace(new, trimmed=True), lines, is_dropped
        )
    ):
        before, after = old.tokens_at(miss[:1])[0], new.tokens_at(miss[1:])[0]
        cause = "spaces, quotes or separators around it"
        if "\ufeff" in before + after:
            cause = "a byte order mark, as files that were joined with cat have"
        raise RefusedError(
            f"{refresh.flag}: {before[:100]!r} on line {miss[0] + 1:,} of {old.name} and "
            f"{after[:100]!r} on line {miss[1] + 1:,} of {new.name} differ only by {cause}, so "
            f"that token would lose its row. Clean the files. If they are two tokens, {EXACTLY}",
            code="vocabulary-format",
        )
    for each, (_, blank), is_unmatched in zip(
        (old, new), oddities, (is_dropped, lines < 0), strict=True
    ):
        if blank and is_unmatched[blank]:
            raise RefusedError(
                f"{refresh.flag}: line {blank + 1:,} of {each.name} is empty, and the other "
                "side has no such line. It would shift every later row. Remove it. If it is a "
                f"token, {EXACTLY}",
                code="vocabulary-format",
            )


def _oddities(vocabulary: Vocabulary) -> tuple[bool, int]:
    """Returns whether any token has padding, and an empty line after the first, or else 0."""
    padded, blank, lines = False, 0, 0
    for block in vocabulary.blocks():
        whole = b"\n" + block
        # A search for one byte is far faster, and most files have none of these.
        edges = (edge for edge in _SUSPECT_EDGES if edge.strip(b"\n")[:1] in block)
        padded = padded or any(edge in whole for edge in edges)
        ends = np.flatnonzero(np.frombuffer(whole, np.uint8) == ord("\n"))
        empty = np.flatnonzero(np.diff(ends) == 1) + lines
        blank, lines = blank or int(empty.max(initial=0)), lines + len(ends) - 1
    return padded, blank


def _near_miss(old: Vocabulary, new: Vocabulary, lines: Array, is_dropped: Array) -> list[int]:
    """Returns the lines of a dropped and a new token that match in this reading, if any do."""
    if lines.min() >= 0 or not is_dropped.any():
        return []
    index, first = Index(old.blocks()), 0
    if index.repeat and old.format != LINES:
        return []  # The numbers tell its tokens apart, so they are no counts.
    for found in map(index.lines_of, new.blocks()):
        missed = (found >= 0) & is_dropped[found] & (lines[first : first + len(found)] < 0)
        if missed.any():
            return [int(found[missed.argmax()]), first + int(missed.argmax())]
        first += len(found)
    return []


def _describe(table: str, refresh: Refresh, lines: Array, is_dropped: Array) -> list[Remark]:
    def shown(vocabulary: Vocabulary, chosen: Array) -> object:
        firsts: list[int] = []
        while (
            len(firsts) < _SHOWN_TOKENS
            and (rest := chosen[firsts[-1] + 1 if firsts else 0 :]).any()
        ):
            firsts.append(len(chosen) - len(rest) + int(rest.argmax()))
        tokens = [token[:_LONGEST_SHOWN] for token in vocabulary.tokens_at(firsts)]
        return Listed(tokens) if tokens else "none"

    is_kept = lines >= 0
    remarks = [
        vocabularies.FIRST_TOKENS(
            table=table,
            kept=shown(refresh.new, is_kept),
            new=shown(refresh.new, ~is_kept),
            dropped=shown(refresh.old, is_dropped),
        )
    ]
    # The warning about few kept rows counts the reserved ones, which may be most of the table.
    if not is_kept.any() and (refresh.reserved or 0) > len(is_dropped):
        remarks.append(vocabularies.NO_TOKEN_KEPT(table=table))
    return remarks


def spare_rows(table: str, rows: int, refresh: Refresh, file: Vocabulary, tokens: int) -> int:
    """Returns how many rows follow the last token. Refuses a file that does not fit the table."""
    after = rows - (refresh.reserved or 0) - tokens
    if after == 0 or (after > 0 and refresh.reserved is not None):
        return after
    name, spare = shlex.quote(table), rows - tokens
    facts = f"{refresh.flag}: table {table!r} has {rows:,} rows, "
    facts += f"and {file.name} has {tokens:,} tokens"
    advice = "Give the vocabulary that the table was trained with."
    if refresh.reserved:
        facts += f" after {refresh.reserved:,} reserved rows"
    elif refresh.reserved is None and 0 < spare <= _MOST_USUAL_RESERVED:
        advice = (
            f"Say how many of the other {spare} rows come before the first token: --reserved "
            f"{name}={spare} for Keras's mask and OOV rows, or --reserved {name}=0 for OOV buckets "
            "after the last token."
        )
    elif refresh.reserved is None and spare > 0:
        advice += (
            f" If it is that one, say with --reserved {name}=N how many mask and OOV rows come "
            f"before the first token. Any others of the {spare:,} spare rows stay at the end."
        )
    raise RefusedError(f"{facts}. {advice}", code="vocabulary-size")
