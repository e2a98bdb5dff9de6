"""Turns the keywords of a public function, as people type them, into a Request."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from fractions import Fraction
from typing import Any, ParamSpec, SupportsIndex, TypeVar

import numpy as np

from reshard import formats, storage
from reshard.conventions.torchrec.collisions import DEFAULT_HASH_SIZE, MOST_RANKS
from reshard.errors import RefusedError, listing, suggestion
from reshard.layout.optimizers import PARAMETERS, parse_optimizer
from reshard.layout.table import Shape
from reshard.layout.topology import Topology, parse_slice
from reshard.model.checkpoint import ReadOptions
from reshard.model.quantizers import BITS
from reshard.model.target import StackingHints
from reshard.model.tensor import Extent
from reshard.remarks import catalogue
from reshard.resolve.request import Edits, GivenLayouts, Request, Running
from reshard.resolve.row_maps import open_row_map
from reshard.resolve.sources import read_layouts_file, read_spec
from reshard.units import KIB, MIB, format_size, parse_count, parse_size
from reshard.vocabulary.files import FORMATS, LINES, Vocabulary
from reshard.vocabulary.matching import Refresh
from reshard.vocabulary.tokens import Tokens

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")
Pairs = Mapping[str, Value] | Sequence[str] | str | None
"""A mapping, or `NAME=VALUE` strings as on the command line."""
Count = SupportsIndex | str
"""An integer, or text such as "2M"."""
Strings = Sequence[str] | str | None

DEFAULT_MEMORY = 128 * MIB
_LEAST_MEMORY = 64 * KIB
_DTYPES = {
    "float32": ("fp32", "f32"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "int8": ("qint8",),
    "int4": ("quint4x2",),
}
_SWITCHES = {
    "with_dense",
    "expand_rowwise",
    "drop_slots",
    "no_stacking",
    "set_latest",
    "stats",
    "strict",
    "allow_shrink",
    "verify",
}
_FILLING = {"init", "init_deviation", "seed", "slot_init"}
_EDITS = {field.name for field in dataclasses.fields(Edits)} - _FILLING
_PLACING = {"no_stacking", "stack", "batch_size", "first_table", "tf_version", "format", "key"}
_FOLLOW_FORM = "--follow T=KEY[:AXIS]"
_RENAME_FORM, _ADD_FORM, _DENSE_FORM = "--rename OLD=NEW", "--add T=ROWSxWIDTH", "--dense OLD=NEW"
_SECOND_PAIR = re.compile(r"[^=]+=[^=]*[,; ][^=]+=")
_KEY_OF_ONE = re.compile(r"[^={}]+=.")
_TARGETS = ("to", "devices", "like", "into")


def suggesting_keywords(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Answers a mistyped keyword with the nearest one."""

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        known = inspect.signature(function).parameters
        if name := min(keywords.keys() - known.keys(), default=None):
            raise TypeError(f"Unexpected keyword {name!r}. {suggestion(name, known)}")
        return function(*arguments, **keywords)

    return checked


def make_request(keywords: Mapping[str, Any], default_memory: int = DEFAULT_MEMORY) -> Request:
    """Makes every refusal that needs no checkpoint. A keyword that is absent counts as unset."""
    given = {name: value for name, value in keywords.items() if _is_set(name, value)}
    topology = _topology(given)
    layouts = _layouts(given, topology)
    if "with_dense" in given and "into" not in given:
        raise RefusedError("--with-dense replaces the dense weights of --into, so it needs that.")
    if "dense" in given and "with_dense" not in given:
        raise RefusedError("--dense pairs the layers that --with-dense brings, so it needs that.")
    key, table_keys = _keys(given.get("key"))
    return Request(
        given=frozenset(map(_flag, given)),
        has_edits=not given.keys().isdisjoint(_EDITS),
        asks_for_change=not given.keys().isdisjoint(_EDITS | _PLACING),
        reading=_reading(given),
        only=_list(given.get("only")),
        with_dense="with_dense" in given,
        dense=_pairs(given.get("dense"), _DENSE_FORM),
        embedding=given["embedding"].strip("/") if "embedding" in given else None,
        edits=_edits(given),
        running=_running(given, default_memory),
        topology=topology,
        unsharded="to" in given and topology is None,
        layouts=layouts,
        like=storage.normalize(given["like"]) if "like" in given else None,
        into=storage.normalize(given["into"]) if "into" in given else None,
        format=_format(given),
        key=key,
        table_keys=table_keys,
        assets=_assets(given.get("asset")),
        stacking=_stacking(given),
        ids=storage.normalize(given["ids"]) if "ids" in given else None,
        headroom=_headroom(str(given.get("headroom", "25%"))),
        step=_count(given, "step", least=0),
        set_latest=bool(given.get("set_latest")),
        allow_shrink=bool(given.get("allow_shrink")),
        edits_until=_count(given, "edits_until", least=0),
        strict=bool(given.get("strict")),
        allow=_allowed_codes(_list(given.get("allow"))),
    )


def _allowed_codes(typed: Sequence[str]) -> frozenset[str]:
    codes = [code.strip() for text in typed for code in text.split(",") if code.strip()]
    known = sorted({kind.code for kind in catalogue() if kind.level == "warning"}) if codes else []
    for code in codes:
        if code not in known:
            raise RefusedError(
                f"--allow: no warning has the code {code!r}. {suggestion(code, known)}",
                code="unknown-code",
            )
    return frozenset(codes)


def _keys(value: Pairs[str]) -> tuple[str | None, dict[str, str]]:
    """Returns the template for all tables, and those for single ones."""
    if isinstance(value, Mapping):
        return None, dict(value)
    texts = _list(value)
    general = list(dict.fromkeys(text for text in texts if not _KEY_OF_ONE.match(text)))
    if len(general) > 1:
        raise RefusedError(
            f"--key is given as {listing(general)}. Say which table each is for: --key T=TEMPLATE."
        )
    single = _pairs([text for text in texts if _KEY_OF_ONE.match(text)], "--key T=TEMPLATE")
    return next(iter(general), None), single


def _followers(value: Mapping[str, Strings] | Strings) -> list[tuple[str, str, int | None]]:
    if isinstance(value, Mapping):
        pairs = [(table, key) for table, keys in value.items() for key in _list(keys)]
    else:
        pairs = [pair for text in _list(value) for pair in _pairs(text, _FOLLOW_FORM).items()]
    found: list[tuple[str, str, int | None]] = []
    for table, text in dict.fromkeys(pairs):
        match = re.fullmatch(r"(.+):(-?\d{1,2})", text, re.DOTALL)
        found.append((table, match[1], int(match[2])) if match else (table, text, None))
    return found


def _is_set(keyword: str, value: object) -> bool:
    if keyword in _SWITCHES:
        return bool(value)
    empty = isinstance(value, Sized) and not isinstance(value, str) and not len(value)
    return not (value is None or value is False or empty)


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


EDIT_FLAGS = frozenset(map(_flag, _EDITS))


def _count(given: Mapping[str, Any], keyword: str, least: int = 1) -> int | None:
    return parse_count(given[keyword], _flag(keyword), least) if keyword in given else None


def _list(value: Sequence[Value] | str | None) -> list[Value | str]:
    return [value] if isinstance(value, str) else list(() if value is None else value)


def _pairs(value: Pairs[Value], form: str, at_last_equals: bool = False) -> dict[str, Value | str]:
    """`form` is the flag with its placeholder, for messages."""
    if isinstance(value, Mapping):
        return dict(value)
    pairs: dict[str, Value | str] = {}
    for text in _list(value):
        name, _, setting = text.rpartition("=") if at_last_equals else text.partition("=")
        if not name or not setting:
            raise RefusedError(f"{text!r} does not have the form {form}.")
        if _SECOND_PAIR.match(text) and form in (_RENAME_FORM, _ADD_FORM, _DENSE_FORM):
            flag = form.partition(" ")[0]
            raise RefusedError(f"{flag} takes one pair, and {text!r} has several. Repeat the flag.")
        if pairs.setdefault(name, setting) != setting:
            raise RefusedError(f"{form} is given twice for {name!r}.")
    return pairs


def _layouts(given: Mapping[str, Any], topology: Topology | None) -> GivenLayouts | None:
    """JAX's spec lacks the number of devices, so it alone may come with a topology."""
    if not given.get("layouts"):
        return None
    if topology is None and "to" not in given:
        return read_layouts_file(given["layouts"])
    if spec := topology and read_spec(given["layouts"], topology):
        return spec
    flag = "--to" if "to" in given else "--devices"
    raise RefusedError(f"{flag} and --layouts each give the target. Use one of them.")


def _reading(given: Mapping[str, Any]) -> ReadOptions:
    slots = {}
    for label, key in _pairs(given.get("slot"), "--slot TABLE:SLOT=KEY").items():
        table, _, slot = label.rpartition(":")
        if not table or not slot or slot == PARAMETERS:
            raise RefusedError(f"--slot {label}: name a table and a slot, as in user:momenta=KEY.")
        slots[table, slot] = key
    options = ReadOptions(
        tables=_pairs(given.get("table"), "--table NAME=KEY"),
        slots=slots,
        follow=_followers(given.get("follow")),
        keep=frozenset(_list(given.get("keep"))),
    )
    described = given.get("source_layouts")
    return read_layouts_file(described).describing(options) if described else options


def _format(given: Mapping[str, Any]) -> str | None:
    if given.get("format"):
        return formats.named(given["format"]).name
    return formats.by_suffix(os.fspath(given["dst"])) if "dst" in given else None


def _topology(given: Mapping[str, Any]) -> Topology | None:
    if ("devices" in given) != ("cores_per_device" in given):
        raise RefusedError(
            "--devices and --cores-per-device go together: v5p has 4 cores per device, and v6e "
            "and tpu7x have 2. Or name the slice with --to."
        )
    ways = [way for way in _TARGETS if way in given]
    if len(ways) > 1:
        raise RefusedError(f"--{ways[0]} and --{ways[1]} each give the target. Use one of them.")
    if "to" in given:
        return None if given["to"].strip().lower() == "unsharded" else parse_slice(given["to"])
    devices, cores = _count(given, "devices"), _count(given, "cores_per_device")
    return Topology(devices, cores) if devices and cores else None


def _stacking(given: Mapping[str, Any]) -> StackingHints:
    if "stack" in given and given.get("no_stacking"):
        raise RefusedError("--stack and --no-stacking contradict each other.")
    text = str(given.get("tf_version", "")).strip()
    version = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.\S*)?", text)
    if "tf_version" in given and version is None:
        raise RefusedError(f"--tf-version: {text!r} is not a version, such as 2.21.")
    return StackingHints(
        no_stacking=bool(given.get("no_stacking")),
        stacks=[
            list(filter(None, stack.split(","))) if isinstance(stack, str) else stack
            for stack in _list(given.get("stack"))
        ],
        batch_size=_count(given, "batch_size"),
        first_table=given.get("first_table"),
        library_version=(int(version[1]), int(version[2])) if version else None,
    )


def _headroom(text: str) -> Fraction:
    """A factor below 1 would make no sense, so such a number is the share to add."""
    match = re.fullmatch(r"\+?(\d{1,4}\.?\d*|\.\d+) ?(%|x|)", text.strip())
    if match is None or (match[2] != "%" and float(match[1]) > 10):
        raise RefusedError(
            f"--headroom: {text!r} is neither a factor up to 10, such as 1.25, nor a share to add, "
            "such as 25%."
        )
    number = Fraction(match[1])
    return 1 + number / 100 if match[2] == "%" else number + (number < 1)


def _running(given: Mapping[str, Any], default_memory: int) -> Running:
    memory = parse_size(given.get("memory", default_memory), "--memory")
    if memory < _LEAST_MEMORY:
        raise RefusedError(
            f"--memory is {format_size(memory)}, and any run needs {format_size(_LEAST_MEMORY)}. "
            "Give a unit, as in 512MiB."
        )
    if given.get("dask") and given.get("executor"):
        raise RefusedError("Give dask= or executor=, not both.")
    workers = _count(given, "workers")
    return Running(memory, workers, given.get("dask"), given.get("executor"), given.get("progress"))


def _edits(given: Mapping[str, Any]) -> Edits:
    row_maps = _pairs(given.get("row_map"), "--row-map T=FILE.npy")
    resizes = _pairs(given.get("resize"), "--resize T=ROWS", at_last_equals=True)
    widths = _pairs(given.get("widen"), "--widen T=WIDTH", at_last_equals=True)
    additions = _pairs(given.get("add"), _ADD_FORM, at_last_equals=True)
    slot_values = _pairs(given.get("slot_init"), "--slot-init SLOT=VALUE")
    init, deviation = _init(given["init"]) if "init" in given else (None, None)
    vocab, tokens = _vocabularies(given)
    if (ranks := _count(given, "ranks")) and ranks > MOST_RANKS:
        raise RefusedError(f"--ranks: TorchRec's managed collisions take at most {MOST_RANKS:,}.")
    dtype = _dtype(given["dtype"]) if "dtype" in given else None
    for_slots = [keyword for keyword in ("optimizer", "expand_rowwise") if given.get(keyword)]
    if dtype in BITS and for_slots:
        raise RefusedError(
            f"A table in {dtype} is for serving, and has no slots. Omit {_flag(for_slots[0])}."
        )
    return Edits(
        drop=_list(given.get("drop")),
        row_map={name: open_row_map(name, rows) for name, rows in row_maps.items()},
        vocab=vocab,
        tokens=tokens,
        ranks=ranks,
        hash_size=_hash_sizes(given.get("hash_size")),
        changed_since=storage.normalize(given["changed_since"])
        if "changed_since" in given
        else None,
        widen={name: parse_count(width, f"--widen {name}") for name, width in widths.items()},
        expand_rowwise="expand_rowwise" in given,
        resize={name: parse_count(rows, f"--resize {name}") for name, rows in resizes.items()},
        rename=_pairs(given.get("rename"), _RENAME_FORM),
        add={name: _shape(shape, f"--add {name}") for name, shape in additions.items()},
        optimizer=parse_optimizer(given["optimizer"]) if given.get("optimizer") else None,
        drop_slots=bool(given.get("drop_slots")) or dtype in BITS,
        dtype=dtype,
        init=init,
        init_deviation=deviation,
        seed=_count(given, "seed", least=0),
        slot_init={slot: _number(v, f"--slot-init {slot}") for slot, v in slot_values.items()},
    )


def _vocabularies(given: Mapping[str, Any]) -> tuple[dict[str, Refresh], dict[str, Tokens]]:
    """Returns what `--vocab` and `--tokens` ask for, by table."""
    token_files = _pairs(given.get("tokens"), "--tokens T=FILE")
    files = _pairs(given.get("vocab"), "--vocab T=OLD,NEW")
    reserved = _pairs(given.get("reserved"), "--reserved T=N", at_last_equals=True)
    if strays := sorted(reserved.keys() - files.keys() - token_files.keys()):
        raise RefusedError(
            f"--reserved {strays[0]} goes with --vocab {strays[0]}=OLD,NEW, or with --tokens."
        )
    rows = {name: parse_count(count, f"--reserved {name}", 0) for name, count in reserved.items()}
    layouts = _vocabulary_formats(given.get("vocab_format", LINES))
    found, is_given = {}, "vocab_format" in given
    for name, pair in files.items():
        paths = pair.split(",") if isinstance(pair, str) else list(pair)
        if len(paths) != 2:
            raise RefusedError(f"--vocab {name}: {pair!r} is not two files, as in old.txt,new.txt.")
        old, new = map(Vocabulary, map(storage.normalize, paths), layouts)
        found[name] = Refresh(old, new, rows.get(name), is_given)
    return found, {
        name: Tokens(Vocabulary(storage.normalize(path), layouts[1]), rows.get(name), is_given)
        for name, path in token_files.items()
    }


def _hash_sizes(value: Pairs[Count] | Count) -> dict[str, int]:
    """Returns the sizes by table, where "" stands for any table."""
    if not isinstance(value, Mapping):
        texts = [str(value)] if isinstance(value, SupportsIndex) else _list(value)
        typed = [text if "=" in text else f"*={text}" for text in map(str, texts)]
        value = _pairs(typed, "--hash-size [T=]N", at_last_equals=True)
    sizes = {
        "" if name == "*" else name: parse_count(n, "--hash-size", 0) for name, n in value.items()
    }
    if max(sizes.values(), default=0) > DEFAULT_HASH_SIZE:
        raise RefusedError(f"--hash-size: TorchRec's largest is {DEFAULT_HASH_SIZE}.")
    return sizes


def _vocabulary_formats(text: str) -> tuple[str, str]:
    """Returns the format of the old files and that of the new, which `text` may give apart."""
    old, _, new = text.lower().replace("_", "-").replace(" ", "").partition(",")
    for name in (old, new or old):
        if name not in FORMATS:
            raise RefusedError(
                f"--vocab-format: unknown format {name!r}. {suggestion(name, FORMATS)}"
            )
    return old, new or old


def _assets(value: Pairs[storage.PathLike]) -> dict[str, Extent]:
    assets = {}
    for name, given in _pairs(value, "--asset NAME=FILE").items():
        path = storage.normalize(given)
        info = storage.stat(path)
        if info is None:
            raise RefusedError(f"--asset {name}: there is no file at {path}.")
        assets[name.removeprefix("assets/")] = Extent(path, 0, info.size)
    return assets


def _shape(shape: tuple[Count, Count] | str, flag: str) -> Shape:
    sizes = re.split(r"[xX*\N{MULTIPLICATION SIGN}]", shape) if isinstance(shape, str) else shape
    if len(sizes) != 2:
        raise RefusedError(f"{flag}: {shape!r} is not ROWSxWIDTH, such as 2Mx64.")
    return parse_count(sizes[0], flag), parse_count(sizes[1], flag)


def _dtype(dtype: object) -> str:
    text = str(getattr(dtype, "__name__", dtype)).strip().lower()
    for name, aliases in _DTYPES.items():
        if text in (name, *aliases):
            return name
    raise RefusedError(f"--dtype: unknown dtype {text!r}. {suggestion(text, _DTYPES)}")


def _init(text: str) -> tuple[str, float | None]:
    kind, colon, deviation = text.strip().lower().partition(":")
    if kind not in ("zeros", "mean", "normal") or (colon and kind != "normal"):
        raise RefusedError(f"--init: {text!r} is none of zeros, mean, normal and normal:STD.")
    if colon and _number(deviation, "--init normal") < 0:
        raise RefusedError("--init normal: a standard deviation cannot be negative.")
    return kind, float(deviation) if colon else None


def _number(value: float | str, flag: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise RefusedError(f"{flag}: {value!r} is not a finite number, such as 0.1.")
    return number
