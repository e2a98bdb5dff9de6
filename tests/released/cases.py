"""The requests that release 4acf160 answered. make.py stores its answers, and the tests ask again.

Relative paths start at stored/. Only the public API is used, so this runs on any version.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import reshard
from tests.support.values import read_values

STORED = Path(__file__).parent / "stored"
SOURCE = "source/ckpt-7"

EDITS = {
    "drop": ["country"],
    "row_map": ["item=row_map.npy"],
    "resize": ["user=45"],
    "rename": ["user=member"],
    "add": ["query=6x8"],
    "seed": 11,
}
_TARGETS = {
    "tf": {"to": "v6e-1"},
    "orbax": {"format": "orbax", "to": "v6e-1"},
    "safetensors": {"format": "safetensors"},
    "dcp": {"format": "dcp"},
    "torchsnapshot": {"format": "torchsnapshot"},
    "torch": {"format": "torch"},
}

# The files of these results are kept, each at outputs/NAME/result.
OUTPUTS = {
    **{name: target | EDITS for name, target in _TARGETS.items()},
    "tf-unsharded": {"to": "unsharded"},
    "orbax-unsharded": {"format": "orbax", "to": "unsharded"},
    "orbax-own-layouts": {"src": "orbax-no-spec", "source_layouts": "orbax.pbtxt", "to": "v6e-1"},
    # No convention finds tables at these keys, so only the note `reshard_tables` names them.
    **{
        f"{name}-own-keys": {"format": name, "key": "mine.{table}", "drop": ["user", "wide"]}
        for name in ("safetensors", "dcp", "torchsnapshot", "torch")
    },
}

# Of these, only the report and the digests of the rows are kept.
REQUESTS = {
    **OUTPUTS,
    "devices": {"devices": 3, "cores_per_device": 2, "memory": "16MiB", "workers": 1},
    "prediction": {"to": "v5p-8", "batch_size": 32, "first_table": "item", "tf_version": "2.21"},
    "stack": {"to": "v6e-4", "stack": ["country,user", "item"]},
    "no-stacking": {"to": "tpu7x-8", "no_stacking": True},
    "layouts": {"layouts": "layouts/written.pbtxt"},
    "like": {"like": "outputs/tf-unsharded/result"},
    "into": {"src": "outputs/orbax-unsharded/result", "into": SOURCE},
    "embedding": {"embedding": "embedding", "to": "v6e-4", "verify": True},
    "table": {"table": ["extra=dense/.ATTRIBUTES/VARIABLE_VALUE"], "format": "safetensors"},
    "optimizer": {"optimizer": "adagrad_momentum", "slot_init": ["momenta=0.25"]},
    "adam": {"optimizer": "adam"},
    "ftrl": {"optimizer": "ftrl", "resize": ["user=40"], "init": "zeros"},
    "cast": {"format": "safetensors", "dtype": "bfloat16", "drop_slots": True},
    "shrink": {"resize": ["user=10"]},
}

# Each gives `user` three new rows, and most add a table.
_GROW = {"resize": ["user=40"], "add": ["query=2x8"]}
NEW_ROWS = {
    "default": _GROW,
    "seed-1": _GROW | {"seed": 1},
    "large-seed": _GROW | {"seed": 2**40 + 3},
    "zeros": _GROW | {"init": "zeros"},
    "mean": {"resize": ["user=40"], "init": "mean"},
    "normal": _GROW | {"init": "normal", "seed": 1},
    "normal-0.02": _GROW | {"init": "normal:0.02", "seed": 7},
    "slot-init": _GROW | {"slot_init": ["accumulators=0.5"]},
}

# These were stopped before they could publish. A "-half" had moved only some of its rows.
INTERRUPTED = {name: OUTPUTS[name] for name in _TARGETS} | {
    "orbax-step": OUTPUTS["orbax"] | {"step": 7},
    "tf-half": OUTPUTS["tf"],
    "dcp-half": OUTPUTS["dcp"],
}

# A journal holds digests of absolute paths and of modification times, and git keeps neither. On
# Linux this absolute path leads to the working directory, wherever that is.
HERE = "/proc/self/cwd"
_MODIFIED = 1_700_000_000


def convert(options, dst):
    options = dict(options)
    return reshard.convert(options.pop("src", SOURCE), dst, **options)


def copy_inputs(folder):
    """Puts the inputs of the interrupted runs in `folder`, with the times that they had."""
    shutil.copytree(STORED / "source", folder / "source")
    shutil.copy(STORED / "row_map.npy", folder)
    for file in (*(folder / "source").iterdir(), folder / "row_map.npy"):
        os.utime(file, (_MODIFIED, _MODIFIED))


def convert_here(options, **more):
    """Converts within the working directory, by paths that are the same on every machine."""
    paths = {"src": f"{HERE}/{SOURCE}", "row_map": [f"item={HERE}/row_map.npy"]}
    return convert(options | paths | more, f"{HERE}/out/result")


def digests(path):
    """The dtype, the shape and a digest of the cells of each table and slot."""
    return {
        f"{table}/{slot}": f"{cells.dtype}{list(cells.shape)} "
        + hashlib.sha256(cells.tobytes()).hexdigest()[:16]
        for table, slots in read_values(path).items()
        for slot, cells in slots.items()
    }


def new_rows(path):
    """The rows that a request of NEW_ROWS made."""
    first_new = {"user": 37, "query": 0}
    return {
        f"{table}/{slot}": cells[first_new[table] :].tolist()
        for table, slots in read_values(path).items()
        if table in first_new
        for slot, cells in slots.items()
    }


def as_flags(options):
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            words += [flag] if each is True else [flag, str(each)]
    return words


def answers(name):
    return json.loads((STORED / f"{name}.json").read_text())
