"""Vocabulary files as people have them: the clean result, or a refusal that names the cause."""

import json
import re

import numpy as np
import pytest

import reshard

OLD, NEW = ["the", "of", "a b", "7", "and"], ["of", "the", "7", "fresh", "a b"]
ROW_MAP = [1, 0, 3, -1, 2]
BOM = "\ufeff"


def lines(tokens, form="{token}"):
    return "".join(
        form.format(token=t, count=900 - n * len(t)) + "\n" for n, t in enumerate(tokens)
    )


@pytest.fixture
def refresh(tmp_path):
    """Returns the row map that two files give, as the result's own cells show it."""
    np.save(tmp_path / "w.npy", np.arange(1.0, 6, dtype=np.float32)[:, None])

    def run(old, new, **flags):
        (tmp_path / "old").write_text(old), (tmp_path / "new").write_text(new)
        files = {"w": (tmp_path / "old", tmp_path / "new")}
        flags |= {"vocab": files, "init": "zeros", "overwrite": True}
        run.report = reshard.convert(tmp_path / "w.npy", tmp_path / "out.npy", **flags)
        return (np.load(tmp_path / "out.npy")[:, 0] - 1).tolist()

    return run


def test_the_report_shows_the_first_tokens_of_each_fate(refresh):
    assert refresh(lines(OLD), lines(NEW)) == ROW_MAP
    (remark,) = [remark for remark in refresh.report.remarks if remark.code == "first-tokens"]
    assert remark.message.endswith("kept: 'of', 'the', '7'; new: 'fresh'; dropped: 'and'.")


@pytest.mark.parametrize("ending", ["\n", "\n\n\n", "  \n", "\n \t"])
def test_blank_lines_at_the_end_are_no_tokens(refresh, ending):
    assert refresh(lines(OLD) + ending, lines(NEW) + ending) == ROW_MAP


def test_an_empty_first_line_is_a_token(refresh):
    assert refresh(lines(["", *OLD[1:]]), lines(["", "and", "of"])) == [0, 4, 1]


@pytest.mark.parametrize(
    ("old_form", "new_form"),
    [
        ("{count} {token}", "{count} {token}"),
        ("{count:7} {token}", "{count:7} {token}"),
        ("{token}\t{count}", "{token}\t{count}"),
        ("{token}", "{count}.5 {token}"),
        ("{token} {count}", "{token}"),
    ],
)
def test_counts_are_refused_with_the_flag_that_reads_them(refresh, old_form, new_form):
    files = lines(OLD, old_form), lines(NEW, new_form)
    with pytest.raises(reshard.RefusedError, match="have counts") as refusal:
        refresh(*files)
    advice = re.search(r"--vocab-format (\S+)\.", str(refusal.value))[1]
    assert refresh(*files, vocab_format=advice) == ROW_MAP


def test_numbers_that_keep_no_token_from_matching_are_parts_of_the_tokens(refresh):
    old, new = [f"size {n}" for n in range(5)], ["size 4", "size 0", "size 77"]
    assert refresh(lines(old), lines(new)) == [4, 0, -1]


def test_a_line_without_its_count_is_refused(refresh):
    with pytest.raises(reshard.RefusedError, match=r"Line 2 of .* is 'of'"):
        refresh("5 the\nof\n", "5 the\n", vocab_format="count-token")


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (lines(NEW, "{token} "), "spaces"),
        (lines(NEW, '"{token}"'), "quotes"),
        (BOM + lines(NEW[:2]) + BOM + lines(NEW[2:]), "byte order mark"),
        (lines([*NEW[:2], "", *NEW[2:]]), "line 3 of .* is empty"),
        (json.dumps({token: n for n, token in enumerate(NEW)}), "is JSON"),
        (json.dumps({"version": "1.0", "model": {"vocab": NEW}}, indent=2), "is JSON"),
        (json.dumps(NEW), "is JSON"),
    ],
)
def test_what_would_cost_tokens_their_rows_is_refused_by_name(refresh, new, cause):
    with pytest.raises(reshard.RefusedError, match=cause) as refusal:
        refresh(lines(OLD), new)
    assert refusal.value.code == "vocabulary-format"


def test_the_format_lines_vouches_for_every_line(refresh):
    assert refresh(lines(OLD), "of \nthe\n", vocab_format="lines") == [-1, 0]


def test_no_unlikely_number_of_reserved_rows_is_advised(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((30, 2), np.float32))
    (tmp_path / "v").write_text("a\nb\n")
    with pytest.raises(reshard.RefusedError, match="trained with") as refusal:
        reshard.convert(tmp_path / "w.npy", tmp_path / "o.npy", vocab={"w": [tmp_path / "v"] * 2})
    assert "w=28" not in str(refusal.value)
