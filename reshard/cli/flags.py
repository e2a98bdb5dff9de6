"""The commands and their flags. A flag's name is also its keyword in Python."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

from absl import logging as _defines_verbosity  # noqa: F401
from absl.flags import argparse_flags

from reshard.errors import RefusedError, suggestion

_EXAMPLES = """\
examples:
  reshard-checkpoint inspect runs/model
  reshard-checkpoint convert runs/model/ckpt-1000 runs/bigger/ --to v5p-128
  reshard-checkpoint convert runs/model export.safetensors --format safetensors --drop-slots
  reshard-checkpoint verify runs/model runs/bigger

exit status: 0 done or equal, 1 different, 2 bad usage or refused, 3 damaged input or failed I/O
--flagfile FILE reads flags from a file, one per line. --verbosity 1 logs more.
"""
_SOURCE = "a checkpoint, or a folder (its latest); a local path, gs:// or s3://"


class _Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each command's parser refuses its own unknown flags, since it knows the right ones."""
        parsed, unknown = super().parse_known_args(args, namespace)
        for word in unknown:
            if word.startswith("-"):
                flag, known = word.partition("=")[0], re.findall(r"--[a-z-]+", self.format_usage())
                self.error(f"There is no flag {flag}. {suggestion(flag, known)}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        if command := re.search(r"COMMAND: invalid choice: '(.*)' \(choose from (.*)\)", message):
            known = re.findall(r"\w+", command[2])
            message = f"There is no command {command[1]!r}. {suggestion(command[1], known)}"
        raise RefusedError(f"{message}\nSee `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="reshard-checkpoint",
        description="Moves embedding tables between TPU SparseCore layouts and frameworks.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = summary[0].upper() + summary[1:] + "."
        added: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        return added

    inspect = command("inspect", "show a checkpoint's tables, slots and stacks")
    inspect.add_argument("src", metavar="SRC", help=_SOURCE)
    _switch(inspect, "--json", "print JSON")
    _switch(inspect, "--layouts", "print its layouts, as convert --layouts reads them")
    _many(inspect, "--rows", "TABLE:ID,ID,...", "print these rows, with their slots")
    _many(inspect, "--only", "GLOB", "show just these tables")
    _source_flags(inspect.add_argument_group("source"))

    convert = command("convert", "write a checkpoint in another layout or format")
    convert.add_argument("src", metavar="SRC", help=_SOURCE)
    convert.add_argument("dst", metavar="DST", help="a new prefix, file or folder/")
    _target_flags(convert)
    _shared_flags(convert)
    result = convert.add_argument_group("result")
    _switch(result, "--dry-run", "show the plan and write nothing")
    _switch(result, "--verify", "then compare the result with the source")
    _switch(result, "--overwrite", "replace DST; it stays whole until the new one is")
    _switch(result, "--resume", "finish an interrupted run with the same flags")
    _switch(result, "--set-latest", "make TensorFlow's `checkpoint` file name DST")

    verify = command("verify", "check checksums, and compare two checkpoints in any layouts")
    verify.add_argument("a", metavar="A", help=_SOURCE)
    verify.add_argument("b", metavar="B", nargs="?", help="must hold what A does, after the edits")
    _one(verify, "--layouts", "FILE", "describe a B that stores no layouts")
    _shared_flags(verify)

    demo = command("demo", "inspect, convert and verify a small real checkpoint")
    demo.add_argument("folder", metavar="DIR", nargs="?", help="keep the files here")
    return parser


def _switch(group: Any, flag: str, help: str) -> None:
    group.add_argument(flag, action="store_true", help=help)


def _one(group: Any, flag: str, value: str, help: str) -> None:
    group.add_argument(flag, metavar=value, help=help)


def _many(group: Any, flag: str, value: str, help: str) -> None:
    group.add_argument(flag, metavar=value, action="append", help=f"{help} (repeatable)")


def _source_flags(group: Any) -> None:
    _many(group, "--table", "NAME=KEY", "take the plain 2-D tensor KEY for a table")
    _many(group, "--slot", "TABLE:SLOT=KEY", "the tensor KEY is that table's optimizer state")
    _one(group, "--source-layouts", "FILE", "describe a source that stores no layouts")


def _target_flags(parser: argparse.ArgumentParser) -> None:
    target = parser.add_argument_group("target")
    _one(target, "--to", "SLICE", "v5p-128, v6e-16, tpu7x-8, ..., or unsharded")
    _one(target, "--devices", "N", "any topology, with --cores-per-device")
    _one(target, "--cores-per-device", "K", "4 on v5p, 2 on v6e and tpu7x")
    _one(target, "--layouts", "FILE", "exactly these layouts; with --into, those of its CKPT")
    _one(target, "--like", "CKPT", "exactly the layouts of this checkpoint")
    formats = "tf, savedmodel, orbax, keras, dcp, torchsnapshot, torch, safetensors or npy"
    _one(target, "--format", "NAME", formats)
    _one(target, "--step", "N", "the step to write into a run's folder (default: the source's)")
    guess = parser.add_argument_group(
        "prediction", "With --to or --devices the job's layouts are predicted. These correct that."
    )
    _one(guess, "--batch-size", "N", "the first feature's samples per device")
    _one(guess, "--first-table", "T", "the table that the first feature looks up")
    _many(guess, "--stack", "A,B,C", "these tables share an optimizer, and so a stack")
    _switch(guess, "--no-stacking", "give every table a stack of its own")
    _one(guess, "--tf-version", "X.Y", "the job's TensorFlow")


def _shared_flags(parser: argparse.ArgumentParser) -> None:
    _switch(parser, "--json", "print the report as JSON")
    names = parser.add_argument_group("where tables are")
    _source_flags(names)
    _many(names, "--keep", "KEY", "this tensor only looks like a table's: copy it as it is")
    _many(names, "--only", "GLOB", "take just these tables")
    _one(names, "--embedding", "PATH", "take only this embedding, and pass the others through")
    _one(names, "--into", "CKPT", "the target is a copy of CKPT with our tables in it")
    _switch(names, "--with-dense", "with --into, bring the source's dense weights too")
    _one(names, "--key", "TEMPLATE", "where tables go in the target, as in 'emb.{table}.weight'")
    edits = parser.add_argument_group("edits", "They apply in this order, to the source's names.")
    _many(edits, "--drop", "T", "leave a table out")
    _many(edits, "--row-map", "T=FILE.npy", "new row i is old row map[i]; -1 is a fresh row")
    _many(edits, "--vocab", "T=OLD,NEW", "rows follow their tokens from one file to the other")
    _many(edits, "--reserved", "T=N", "N rows, such as mask and OOV, precede the first token")
    _many(edits, "--resize", "T=ROWS", "grow a table, or cut its last rows")
    _many(edits, "--widen", "T=WIDTH", "add columns, filled by --init")
    _many(edits, "--rename", "OLD=NEW", "rename a table")
    _many(edits, "--add", "T=ROWSxWIDTH", "add a fresh table")
    _switch(edits, "--expand-rowwise", "make a full accumulator of row-wise Adagrad state")
    _one(edits, "--optimizer", "NAME", "sgd, adagrad, adagrad_momentum, adam or ftrl")
    _switch(edits, "--drop-slots", "leave all optimizer state out")
    _one(edits, "--dtype", "NAME", "cast the tables to float32, float16 or bfloat16")
    _one(edits, "--init", "KIND", "new rows: zeros, mean or normal[:STD] (default: TensorFlow's)")
    _one(edits, "--seed", "N", "for new rows (default: 0)")
    _many(edits, "--slot-init", "SLOT=VALUE", "fill what is new in a slot with this")
    running = parser.add_argument_group("running")
    _one(running, "--memory", "SIZE", "the buffer budget (default: 128MiB)")
    _one(running, "--workers", "N", "threads (default: the cores, at most 8)")
    _one(running, "--dask", "ADDRESS", "run on this Dask cluster")
