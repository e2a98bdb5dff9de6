"""The groups of flags that several commands share."""

from __future__ import annotations

import argparse
from typing import Any

SOURCE = "a checkpoint, or a folder (its latest); a local path, gs:// or s3://"


def switch(group: Any, flag: str, help: str) -> None:
    group.add_argument(flag, action="store_true", help=help)


def one(group: Any, flag: str, value: str, help: str) -> None:
    group.add_argument(flag, metavar=value, help=help)


def many(group: Any, flag: str, value: str, help: str) -> None:
    group.add_argument(flag, metavar=value, action="append", help=f"{help} (repeatable)")


def source(group: Any) -> None:
    many(group, "--table", "NAME=KEY", "take the plain 2-D tensor KEY for a table")
    many(group, "--slot", "TABLE:SLOT=KEY", "the tensor KEY is that table's optimizer state")
    one(group, "--source-layouts", "FILE", "describe a source that stores no layouts")


def other_targets(target: Any) -> None:
    one(target, "--devices", "N", "any topology, with --cores-per-device")
    one(target, "--cores-per-device", "K", "4 on v5p, 2 on v6e and tpu7x")
    one(target, "--like", "CKPT", "exactly the layouts of this checkpoint")


def prediction(parser: argparse.ArgumentParser) -> None:
    guess = parser.add_argument_group(
        "prediction", "These correct the layouts that --to or --devices predicts."
    )
    one(guess, "--batch-size", "N", "the first feature's samples per device")
    one(guess, "--first-table", "T", "the table that the first feature looks up")
    many(guess, "--stack", "A,B,C", "these tables share an optimizer and stack")
    switch(guess, "--no-stacking", "give every table a stack of its own")
    one(guess, "--tf-version", "X.Y", "the job's version of TensorFlow")


def tables(parser: argparse.ArgumentParser) -> Any:
    names = parser.add_argument_group("where tables are")
    source(names)
    many(names, "--keep", "KEY", "this tensor only looks like a table's: copy it as it is")
    many(names, "--only", "GLOB", "take just these tables")
    one(names, "--embedding", "PATH", "take only this embedding, and pass the others through")
    return names


def edits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("edits", "They apply in this order, to the source's names.")
    many(group, "--drop", "T", "leave a table out")
    many(group, "--row-map", "T=FILE.npy", "new row i is old row map[i]; -1 is a fresh row")
    many(
        group,
        "--vocab",
        "T=OLD,NEW",
        "rows follow their tokens; both files have a token on each line",
    )
    many(group, "--reserved", "T=N", "N rows (mask, OOV) precede the first token")
    many(group, "--resize", "T=ROWS", "grow a table, or cut its last rows")
    many(group, "--widen", "T=WIDTH", "add columns, filled by --init")
    many(group, "--rename", "OLD=NEW", "rename a table")
    many(group, "--add", "T=ROWSxWIDTH", "add a fresh table")
    switch(group, "--expand-rowwise", "make a full accumulator of row-wise Adagrad state")
    one(group, "--optimizer", "NAME", "sgd, adagrad, adagrad_momentum, adam or ftrl")
    switch(group, "--drop-slots", "leave all optimizer state out")
    one(group, "--dtype", "NAME", "cast the tables to float32, float16 or bfloat16")
    one(group, "--init", "KIND", "new rows: zeros, mean or normal[:STD] (default: TensorFlow's)")
    one(group, "--seed", "N", "for new rows (default: 0)")
    many(group, "--slot-init", "SLOT=VALUE", "fill what is new in a slot with this")


def running(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    one(group, "--memory", "SIZE", "the buffer budget (default: 128MiB)")
    one(group, "--workers", "N", "threads (default: the cores, at most 8)")
    one(group, "--dask", "ADDRESS", "run on this Dask cluster")
