"""The requests that each release answered. make.py stores the answers, and the tests ask again.

Paths start at stored/. A request holds the keywords of `convert`, and may name its `src` and `dst`.
"""

import json
from dataclasses import dataclass
from pathlib import Path

STORED = Path(__file__).parent / "stored"
SOURCE = "source/ckpt-7"


@dataclass(frozen=True)
class Release:
    commit: str
    folder: str
    """Where its files are, within stored/."""
    outputs: dict
    """Requests whose files are kept, each in outputs/NAME."""
    others: dict
    """Requests of which only the inspection and the digests of the rows are kept."""
    new_rows: dict
    """Requests whose new cells are kept."""
    interrupted: dict
    """Requests that were stopped before publishing. A "-half" had moved only some of its rows."""
    reports: dict
    """Commands whose JSON is kept."""

    @property
    def requests(self):
        return self.outputs | self.others

    def output(self, name):
        return destination(self.outputs[name], Path(self.folder, "outputs", name))

    def answers(self, kind):
        return json.loads((STORED / self.folder / f"{kind}.json").read_text())


def destination(request, folder):
    return f"{folder}/{request.get('dst', 'result')}"


def as_flags(options):
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            words += [flag] if each is True else [flag, str(each)]
    return words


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

_OUTPUTS = {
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

_OTHERS = {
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
_NEW_ROWS = {
    "default": _GROW,
    "seed-1": _GROW | {"seed": 1},
    "large-seed": _GROW | {"seed": 2**40 + 3},
    "zeros": _GROW | {"init": "zeros"},
    "mean": {"resize": ["user=40"], "init": "mean"},
    "normal": _GROW | {"init": "normal", "seed": 1},
    "normal-0.02": _GROW | {"init": "normal:0.02", "seed": 7},
    "slot-init": _GROW | {"slot_init": ["accumulators=0.5"]},
}

_INTERRUPTED = {name: _OUTPUTS[name] for name in _TARGETS} | {
    "orbax-step": _OUTPUTS["orbax"] | {"step": 7},
    "tf-half": _OUTPUTS["tf"],
    "dcp-half": _OUTPUTS["dcp"],
}

_REPORTS = {
    "inspect": ["inspect", SOURCE],
    "rows": ["inspect", SOURCE, "--rows", "user:0,36", "--rows", "wide:8"],
    "layouts": ["inspect", SOURCE, "--layouts"],
    "convert": ["convert", SOURCE, "DST", "--to", "v6e-4", "--verify"],
    "dry-run": ["convert", SOURCE, "DST", "--to", "unsharded", "--dry-run"],
    "checked": ["verify", SOURCE],
    "different": ["verify", SOURCE, "outputs/tf/result", *as_flags(EDITS)[:-2]],
}

FIRST = Release("4acf160", ".", _OUTPUTS, _OTHERS, _NEW_ROWS, _INTERRUPTED, _REPORTS)

INPUTS = "2681273/inputs"
_ADDED_TARGETS = {
    "dcp-stacks": {"format": "dcp", "devices": 3, "cores_per_device": 2},
    "keras": {"dst": "result.weights.h5", "to": "v6e-1"},
    "keras-unsharded": {"dst": "result.weights.h5", "to": "unsharded"},
    "orbax-keras": {"format": "orbax", "key": "pytree/trainable_variables/layer", "to": "v6e-1"},
    "npy": {"format": "npy"},
}
_ADDED_OUTPUTS = {name: target | EDITS for name, target in _ADDED_TARGETS.items()}
_SAVEDMODEL = {"format": "savedmodel", "into": f"{INPUTS}/export", "with_dense": True}
_ARCHIVE = {"src": f"{INPUTS}/model.keras", "source_layouts": f"{INPUTS}/keras.pbtxt"}
_TORCH_JOB = {
    "src": f"{INPUTS}/job.pt",
    "table": ["words=model.words.weight"],
    "slot": ["words:momenta=mine.first", "words:velocities=mine.second"],
}
_VOCABULARY = {"vocab": [f"country={INPUTS}/old.txt,{INPUTS}/new.txt"], "reserved": ["country=1"]}
_IDS = {"ids": f"{INPUTS}/ids.npz", "batch_size": 8, "headroom": "50%"}
_WIDEN = {"widen": ["user=11"], "resize": ["user=40"]}

SECOND = Release(
    "2681273",
    "2681273",
    outputs=_OUTPUTS
    | _ADDED_OUTPUTS
    | {
        "savedmodel": _SAVEDMODEL,
        "keras-archive": _ARCHIVE | {"dst": "result.keras", "to": "v6e-1"},
        "npy-file": {"dst": "item.npy", "only": ["item"], "drop_slots": True},
        "dcp-stacks-own-keys": _ADDED_TARGETS["dcp-stacks"]
        | {"key": "model.ebc.embedding_bags.{table}.weight", "only": ["item", "country"]},
        "orbax-limits": _TARGETS["orbax"] | _IDS,
        # The notes of these name slots at keys of the job's own, and a tied copy.
        "torch-tied": _TORCH_JOB | {"resize": ["words=9"]},
        "safetensors-tied": {
            "src": f"{INPUTS}/tied",
            "table": ["words=embed.weight"],
            "resize": ["words=9"],
        },
    },
    others={
        "only": {"only": ["*e*"], "to": "v6e-4"},
        "vocabulary": _VOCABULARY,
        "widen": {"widen": ["user=16", "country=4"], "seed": 3},
        "keep": _TORCH_JOB | {"keep": ["model.head.weight"], "resize": ["words=9"]},
        "rowwise": {"src": f"{INPUTS}/rowwise", "expand_rowwise": True, "to": "v6e-1"},
        "keras-optimizer": _ARCHIVE | {"format": "tf", "source_layouts": f"{INPUTS}/keras.json"},
    },
    new_rows=_NEW_ROWS
    | {
        "columns": _WIDEN,
        "columns-seed": _WIDEN | {"seed": 5, "slot_init": ["accumulators=0.5"]},
        "columns-zeros": _WIDEN | {"init": "zeros"},
        "columns-normal": _WIDEN | {"init": "normal:0.02", "seed": 7},
    },
    interrupted=_INTERRUPTED
    | {name: _ADDED_OUTPUTS[name] for name in ("dcp-stacks", "keras", "npy")},
    reports=_REPORTS
    | {
        "stats": ["inspect", SOURCE, "--stats", "--only", "user"],
        "stats-not-finite": ["inspect", f"{INPUTS}/nan.npy", "--stats"],
        "table-flags": ["inspect", f"{INPUTS}/tied"],
        "limits": ["inspect", "2681273/outputs/orbax-limits/result"],
        "row-counts": ["convert", SOURCE, "DST", *as_flags(_VOCABULARY)],
        "fit": ["fit", SOURCE],
        "fit-ids": ["fit", SOURCE, "--to", "v6e-4", *as_flags(_IDS), "--write-limits", "DST"],
        "diff-equal": ["diff", SOURCE, "outputs/tf-unsharded/result"],
        "diff-different": ["diff", SOURCE, "outputs/tf/result", "--rename", "user=member"],
    },
)
RELEASES = (FIRST, SECOND)
