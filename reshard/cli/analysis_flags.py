"""The flags of `fit` and `diff`, and those that they lend to `convert` and `inspect`."""

from __future__ import annotations

import argparse

from reshard.cli import flag_groups
from reshard.cli.flag_groups import SOURCE, many, one, switch


def fit_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help=SOURCE)
    parser.add_argument("slices", metavar="SLICE", nargs="*", help="the same as --to")
    switch(parser, "--json", "print the report as JSON")
    target = parser.add_argument_group("targets", "By default, the smallest slice of each kind.")
    many(target, "--to", "SLICE", "v5p-128, v6e-4x4, tpu7x-8, ...")
    flag_groups.other_targets(target)
    one(target, "--layouts", "FILE", "exactly these layouts")
    formats = "the job's: tf, orbax (JAX), keras or dcp (TorchRec); by default the source's"
    one(target, "--format", "NAME", formats)
    limits = limit_flags(parser, "real ids, as .npz or Parquet: an array or column for each table")
    one(limits, "--write-limits", "DIR", "write the files that FDO clients load")
    flag_groups.prediction(parser)
    flag_groups.tables(parser)
    flag_groups.edits(parser)


def limit_flags(parser: argparse.ArgumentParser, use_of_ids: str) -> object:
    limits = parser.add_argument_group("id limits")
    one(limits, "--ids", "FILE", use_of_ids)
    one(limits, "--headroom", "F", "add this to what is observed: 1.25 or 25%% (the default)")
    return limits


def diff_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=SOURCE)
    parser.add_argument("b", metavar="B", help="a later one, in any layout or format")
    switch(parser, "--json", "print the report as JSON")
    names = parser.add_argument_group("where tables are")
    many(names, "--only", "GLOB", "compare just these tables")
    many(names, "--rename", "OLD=NEW", "B has this table under another name")
    flag_groups.source(names)
    one(names, "--key", "TEMPLATE", "where B has plain tables, as in 'emb.{table}.weight'")
    one(names, "--layouts", "FILE", "describe a B that stores no layouts")
    flag_groups.running(parser)
