"""Every flag of every command. A flag's name is also its keyword in Python.

A command offers the flags that its function has a keyword for, so a new flag is one line here.
"""

from __future__ import annotations

from dataclasses import dataclass

from reshard.layout import optimizers


@dataclass(frozen=True)
class Flag:
    name: str
    value: str | None
    """What the help calls its value. None makes it a switch."""
    help: str
    repeats: bool = False
    only: tuple[str, ...] = ()
    """The commands that this line is for. They take it in place of any general line."""

    @property
    def keyword(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")


def _switch(name: str, help: str, *only: str) -> Flag:
    return Flag(name, None, help, only=only)


def _one(name: str, value: str, help: str, *only: str) -> Flag:
    return Flag(name, value, help, only=only)


def _many(name: str, value: str, help: str, *only: str) -> Flag:
    return Flag(name, value, help, repeats=True, only=only)


_FORMATS = "tf, savedmodel, orbax, keras, dcp, torchsnapshot, torch, safetensors, npy or parquet"

GROUPS = {
    "what to show": [
        _switch("--stats", "read the values: NaNs, their size, untrained rows"),
        _one("--top", "N", "list the N rows that moved most in the JSON (default: 5)"),
        _many("--rows", "TABLE:ID,ID,...", "print these rows, with their slots", "inspect"),
        _switch("--layouts", "print its layouts, as convert --layouts reads them", "inspect"),
    ],
    "target": [
        _one("--to", "SLICE", "v5p-128, v6e-16, tpu7x-8, ..., or unsharded"),
        _many("--to", "SLICE", "v5p-128, v6e-4x4, ...; by default the smallest that fit", "fit"),
        _one("--devices", "N", "any topology, with --cores-per-device"),
        _one("--cores-per-device", "K", "4 on v5p, 2 on v6e and tpu7x"),
        _one("--like", "CKPT", "exactly the layouts of this checkpoint"),
        _one("--layouts", "FILE", "exactly these layouts; with --into, those of its CKPT"),
        _one("--layouts", "FILE", "exactly these layouts", "fit"),
        _one("--layouts", "FILE", "describe a B that stores no layouts", "verify", "diff"),
        _one("--into", "CKPT", "a copy of CKPT, with our tables in it"),
        _switch("--with-dense", "with --into, bring the source's dense weights too"),
        _many(
            "--dense", "OLD=NEW", "the source's layer OLD is the target's NEW; * matches any text"
        ),
        _many("--key", "[T=]TEMPLATE", "where the target has tables, as in 'emb.{table}.weight'"),
        _one("--format", "NAME", _FORMATS),
        _one("--format", "NAME", "the job's: tf, orbax (JAX), keras or dcp (TorchRec)", "fit"),
        _one("--ranks", "N", "the world size of a job with managed collisions"),
        _many("--hash-size", "[T=]N", "that job's input_hash_size"),
        _one("--changed-since", "CKPT", "Parquet gets only the rows that differ from CKPT's"),
        _one("--step", "N", "the result's step number (default: the source's)"),
    ],
    "facts that correct the predicted layouts": [
        _one("--batch-size", "N", "the first feature's samples per device"),
        _one("--first-table", "T", "the table that the first feature looks up"),
        _many("--stack", "A,B,C", "these tables share an optimizer and stack"),
        _switch("--no-stacking", "give every table a stack of its own"),
        _one("--tf-version", "X.Y", "the job's version of TensorFlow"),
    ],
    "id limits": [
        _one("--ids", "FILE", "compute limits from these real ids (.npz or Parquet)"),
        _one("--headroom", "F", "add 25% (the default), also typed 1.25 or 0.25; 1 adds nothing"),
        _one("--write-limits", "DIR", "write the files that FDO clients load"),
    ],
    "where tables are": [
        _many("--only", "GLOB", "take just these tables"),
        _one("--embedding", "PATH", "take only this embedding, and pass the others through"),
        _many("--table", "NAME=KEY", "take the plain 2-D tensor KEY for a table"),
        _many("--slot", "TABLE:SLOT=KEY", "the tensor KEY is that table's optimizer state"),
        _many("--follow", "T=KEY[:AXIS]", "the tensor KEY goes by that table's ids"),
        _many("--keep", "KEY", "this tensor only looks like a table's: copy it as it is"),
        _many("--tokens", "T=FILE", "the vocabulary of T's rows, on the side that has no keys"),
        _one("--source-layouts", "FILE", "describe a source that stores no layouts"),
        _many("--rename", "OLD=NEW", "B has this table under another name", "diff"),
        _one("--vocab-format", "NAME", "of --tokens: lines, count-token or token-count", "diff"),
        _many("--reserved", "T=N", "N rows precede the first token", "diff"),
    ],
    "edits, which apply in this order and use the source's names": [
        _many("--drop", "T", "leave a table out"),
        _many("--row-map", "T=FILE.npy", "new row i is old row map[i]; -1 is a fresh row"),
        _many("--vocab", "T=OLD,NEW", "rows follow their tokens, one on each line"),
        _one("--vocab-format", "NAME", "lines, count-token or token-count; or two, as OLD,NEW"),
        _many("--asset", "NAME=FILE", "replace this file of a SavedModel's assets/"),
        _many("--reserved", "T=N", "N rows (mask, OOV) precede the first token"),
        _many("--resize", "T=ROWS", "grow a table, or cut its last rows"),
        _many("--widen", "T=WIDTH", "add columns, filled by --init"),
        _many("--rename", "OLD=NEW", "rename a table"),
        _many("--add", "T=ROWSxWIDTH", "add a fresh table"),
        _switch("--expand-rowwise", "make a full accumulator of row-wise Adagrad state"),
        _one("--optimizer", "NAME", optimizers.alternatives(optimizers.SLOTS)),
        _switch("--drop-slots", "leave all optimizer state out"),
        _one("--dtype", "NAME", "float32, float16 or bfloat16, or quantized int8 or int4"),
        _one("--init", "KIND", "new rows: zeros, mean or normal[:STD] (default: truncated normal)"),
        _one("--seed", "N", "for new rows (default: 0)"),
        _many("--slot-init", "SLOT=VALUE", "fill what is new in a slot with this"),
    ],
    "result": [
        _switch("--dry-run", "show the plan and write nothing"),
        _switch("--verify", "then compare the result with the source"),
        _switch("--overwrite", "replace DST; it stays whole until the new one is"),
        _switch("--resume", "finish an interrupted run with the same flags"),
        _switch("--set-latest", "make TensorFlow's `checkpoint` file name DST"),
    ],
    "for a pipeline": [
        _switch("--json", "print the report, or the error, as JSON"),
        _switch("--strict", "fail at any warning that is not allowed"),
        _many("--allow", "CODE", "with --strict, accept the warnings with this code"),
    ],
    "running": [
        _one("--memory", "SIZE", "the buffer budget (default: 128MiB)"),
        _one("--workers", "N", "threads (default: the cores, at most 8)"),
        _one("--dask", "ADDRESS", "run on this Dask cluster"),
    ],
}
