"""The commands and their flags. A flag's name is also its keyword in Python."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

from absl import logging as _defines_verbosity  # noqa: F401
from absl.flags import argparse_flags

from reshard.cli import flag_groups
from reshard.cli.analysis_flags import diff_flags, fit_flags, limit_flags
from reshard.cli.flag_groups import SOURCE, many, one, switch
from reshard.errors import RefusedError, suggestion

_EXAMPLES = """\
examples:
  reshard-checkpoint inspect runs/model
  reshard-checkpoint fit runs/model --to v5p-128 --to v6e-64 --ids sample.npz
  reshard-checkpoint convert runs/model/ckpt-1000 runs/bigger/ --to v5p-128
  reshard-checkpoint convert runs/model tables.safetensors --drop-slots
  reshard-checkpoint verify runs/model runs/bigger

exit status:
  0 done or equal, 1 different, 2 bad usage or refused, 3 damage or failed I/O

COMMAND --help lists a command's flags.
--flagfile FILE reads flags from a file, one per line. --verbosity 1 logs more.
"""


class _Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each command's parser refuses its own unknown flags, since it knows the right ones."""
        parsed, unknown = super().parse_known_args(args, namespace)
        for word in unknown:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                known = re.findall(r"^  (?:-h, )?(--[a-z-]+)", self.format_help(), re.MULTILINE)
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

    def command(name: str, operands: str, summary: str) -> argparse.ArgumentParser:
        description = summary[0].upper() + summary[1:] + "."
        added: argparse.ArgumentParser = commands.add_parser(
            name,
            help=summary,
            usage=f"%(prog)s {operands}",
            description=description,
            allow_abbrev=False,
        )
        return added

    inspect = command("inspect", "SRC [flags]", "show a checkpoint's tables, slots and stacks")
    inspect.add_argument("src", metavar="SRC", help=SOURCE)
    switch(inspect, "--json", "print JSON")
    switch(inspect, "--layouts", "print its layouts, as convert --layouts reads them")
    many(inspect, "--rows", "TABLE:ID,ID,...", "print these rows, with their slots")
    many(inspect, "--only", "GLOB", "show just these tables")
    switch(inspect, "--stats", "read the rows: NaNs, the size of the values, untrained rows")
    flag_groups.source(inspect.add_argument_group("source"))
    flag_groups.running(inspect)

    summary = "say whether the tables fit a slice, and which id limits they need"
    fit_flags(command("fit", "SRC [SLICE ...] [flags]", summary))

    convert = command(
        "convert", "SRC DST [flags]", "write a checkpoint in another layout or format"
    )
    convert.add_argument("src", metavar="SRC", help=SOURCE)
    convert.add_argument(
        "dst",
        metavar="DST",
        help="a new prefix, file or folder/; an extension such as .npy sets the format",
    )
    _target_flags(convert)
    _shared_flags(convert)
    result = convert.add_argument_group("result")
    switch(result, "--dry-run", "show the plan and write nothing")
    switch(result, "--verify", "then compare the result with the source")
    switch(result, "--overwrite", "replace DST; it stays whole until the new one is")
    switch(result, "--resume", "finish an interrupted run with the same flags")
    switch(result, "--set-latest", "make TensorFlow's `checkpoint` file name DST")

    verify = command(
        "verify", "A [B] [flags]", "check checksums, and compare two checkpoints in any layouts"
    )
    verify.add_argument("a", metavar="A", help=SOURCE)
    verify.add_argument("b", metavar="B", nargs="?", help="must hold what A does, after the edits")
    one(verify, "--layouts", "FILE", "describe a B that stores no layouts")
    _shared_flags(verify)

    diff_flags(
        command("diff", "A B [flags]", "measure how far the tables moved between two checkpoints")
    )

    demo = command("demo", "[DIR]", "inspect, convert and verify a small real checkpoint")
    demo.add_argument("folder", metavar="DIR", nargs="?", help="keep the files here")
    return parser


def _target_flags(parser: argparse.ArgumentParser) -> None:
    target = parser.add_argument_group("target")
    one(target, "--to", "SLICE", "v5p-128, v6e-16, tpu7x-8, ..., or unsharded")
    flag_groups.other_targets(target)
    one(target, "--layouts", "FILE", "exactly these layouts; with --into, those of its CKPT")
    formats = "tf, savedmodel, orbax (JAX), keras, dcp (TorchRec), torchsnapshot, torch, "
    formats += "safetensors or npy"
    one(target, "--format", "NAME", formats)
    one(target, "--step", "N", "the result's step number (default: the source's)")
    flag_groups.prediction(parser)
    limit_flags(parser, "store limits computed from this sample: .npz or Parquet")


def _shared_flags(parser: argparse.ArgumentParser) -> None:
    switch(parser, "--json", "print the report as JSON")
    names = flag_groups.tables(parser)
    one(names, "--into", "CKPT", "the target is a copy of CKPT with our tables in it")
    switch(names, "--with-dense", "with --into, bring the source's dense weights too")
    one(names, "--key", "TEMPLATE", "where tables go in the target, as in 'emb.{table}.weight'")
    flag_groups.edits(parser)
    flag_groups.running(parser)
