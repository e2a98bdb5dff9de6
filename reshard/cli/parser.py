"""The commands with their operands and help, and the parser that is built from them."""

from __future__ import annotations

import argparse
import inspect
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from absl import logging as _defines_verbosity  # noqa: F401
from absl.flags import argparse_flags

import reshard
from reshard.cli.flags import GROUPS, Flag
from reshard.errors import RefusedError, suggestion

_SOURCE = "a checkpoint, or a folder (its latest); a local path, gs:// or s3://"
_HELP_WIDTH = 78
_EPILOG = """\
examples:
  reshard-checkpoint inspect runs/model
  reshard-checkpoint fit runs/model --to v5p-128 --to v6e-64 --ids sample.npz
  reshard-checkpoint convert runs/model/ckpt-1000 runs/bigger/ --to v5p-128
  reshard-checkpoint convert runs/model tables.safetensors --drop-slots
  reshard-checkpoint verify runs/model runs/bigger

exit status:
  0 done or equal, 1 different or failed by --strict, 2 bad usage or refused,
  3 damage or failed I/O

COMMAND --help lists a command's flags.
--flagfile FILE reads flags from a file, one per line. --verbosity 1 logs more.
"""


@dataclass(frozen=True)
class _Command:
    summary: str
    operands: Mapping[str, str]
    """The help of each, by its form in the usage line."""
    common: str = ""
    """The flags that `--help` describes, if there are too many to describe them all."""
    examples: Sequence[str] = ()


_COMMANDS = {
    "inspect": _Command("show a checkpoint's tables, slots and stacks", {"SRC": _SOURCE}),
    "fit": _Command(
        "say whether the tables fit a slice, and which id limits they need",
        {"SRC": _SOURCE, "[SLICE ...]": "the same as --to"},
        common="--to --format --batch-size --ids --headroom --write-limits --resize --json "
        "--strict",
        examples=["runs/model", "runs/model v6e-64 --ids ids.npz --batch-size 512"],
    ),
    "convert": _Command(
        "write a checkpoint in another layout or format",
        {"SRC": _SOURCE, "DST": "a new prefix, file or folder/; an extension sets the format"},
        common="--to --like --into --format --only --vocab --resize --drop-slots --dry-run "
        "--verify --resume --strict",
        examples=[
            "runs/model runs/bigger/ --to v5p-128 --verify",
            "runs/model runs/new/ --vocab item=old.txt,new.txt",
            "runs/model tables.safetensors --drop-slots",
        ],
    ),
    "verify": _Command(
        "check checksums, and compare two checkpoints in any layouts",
        {"A": _SOURCE, "[B]": "must hold what A does, after the edits"},
        common="--into --layouts --only --source-layouts --json --strict",
        examples=["runs/model", "runs/model runs/grown --resize user=2M"],
    ),
    "diff": _Command(
        "measure how far the values moved between two checkpoints, or along a run",
        {"A": _SOURCE, "[B]": "a later one; without it, A is a run and all its steps are compared"},
    ),
    "demo": _Command(
        "inspect, convert and verify a small real checkpoint", {"[DIR]": "keep the files here"}
    ),
}


class _Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
    known_flags: Sequence[str] = ("--version",)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown flags here, where the command's own flags can be suggested."""
        parsed, unknown = super().parse_known_args(args, namespace)
        for word in unknown:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                hint = suggestion(flag, [*self.known_flags, "--help", "--helpfull"])
                self.error(f"There is no flag {flag}. {hint}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        if command := re.search(r"COMMAND: invalid choice: '(.*)' \(choose", message):
            message = f"There is no command {command[1]!r}. {suggestion(command[1], _COMMANDS)}"
        raise RefusedError(f"{message}\nSee `{self.prog} --help`.", code="usage")


def parse(words: Sequence[str]) -> dict[str, Any]:
    """Returns the operands and flags by keyword, with the `command` that they are for."""
    parser = _Parser(
        prog="reshard-checkpoint",
        description="Moves embedding tables between TPU SparseCore layouts and frameworks.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        added = commands.add_parser(
            name,
            help=command.summary,
            usage=f"%(prog)s {' '.join(command.operands)} [flags]",
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        # Finding a command's flags imports its function, which the other commands do not need.
        if name in words:
            _add_operands(added, command.operands)
            _add_flags(added, name, describe_all="--helpfull" in words)
    arguments: dict[str, Any] = vars(parser.parse_args(words))
    if arguments.pop("version"):
        return {"command": "version"}
    if arguments["command"] is None:
        raise RefusedError(f"Name a command.\n\n{parser.format_help().rstrip()}", code="usage")
    return arguments


def _add_operands(parser: _Parser, operands: Mapping[str, str]) -> None:
    for form, help in operands.items():
        name = form.strip("[]. ")
        count = "*" if "..." in form else "?" if form.startswith("[") else None
        parser.add_argument(name.lower(), metavar=name, nargs=count, help=help)


def flags_of(command: str) -> list[Flag]:
    """Returns the flags that a command takes."""
    if command not in reshard.__all__:
        return []
    keywords = {"json", *inspect.signature(getattr(reshard, command)).parameters}
    every = [flag for group in GROUPS.values() for flag in group]
    general = {flag.name: flag for flag in every if not flag.only and flag.keyword in keywords}
    own = {flag.name: flag for flag in every if command in flag.only}
    return list((general | own).values())


def _add_flags(parser: _Parser, name: str, describe_all: bool) -> None:
    command, flags = _COMMANDS[name], flags_of(name)
    parser.known_flags = [flag.name for flag in flags]
    is_short = bool(command.common) and not describe_all
    described = command.common.split() if is_short else parser.known_flags
    for title, members in GROUPS.items():
        group = parser if is_short else parser.add_argument_group(title)
        for flag in members:
            if flag in flags:
                _add_flag(group, flag, flag.name in described)
    parser.epilog = _epilog(name, [flag.name for flag in flags if flag.name not in described])


def _add_flag(group: Any, flag: Flag, is_described: bool) -> None:
    text = f"{flag.help} (repeatable)" if flag.repeats else flag.help
    help = text.replace("%", "%%") if is_described else argparse.SUPPRESS
    if flag.value is None:
        group.add_argument(flag.name, action="store_true", help=help)
    else:
        action = "append" if flag.repeats else "store"
        group.add_argument(flag.name, action=action, metavar=flag.value, help=help)


def _epilog(name: str, other_flags: Collection[str]) -> str:
    parts = []
    if examples := _COMMANDS[name].examples:
        parts.append("\n  ".join(["examples:", *(f"%(prog)s {words}" for words in examples)]))
    if other_flags:
        sentence = f"--helpfull also describes {' '.join(other_flags)}"
        parts.append(textwrap.fill(sentence, _HELP_WIDTH, break_on_hyphens=False))
    return "\n\n".join(parts)
