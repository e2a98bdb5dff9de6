"""Has release 2681273 write stored/2681273. Never run it with later code: that would pin nothing.

The rest of stored/ was written by release 4acf160, with the version of this file in commit 03367b0.
From the root of the repository:

    git worktree add ../released 2681273
    cp -r tests/released ../released/tests/ && cd ../released
    tools/setup dev && tests/peers/jax/setup && tools/setup torch
    .venv-dev/bin/python -m tests.released.make
"""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import Future
from pathlib import Path

import numpy as np

import reshard
from tests.released import cases, signatures
from tests.released.releases import INPUTS, STORED
from tests.released.releases import SECOND as RELEASE

ROOT = STORED.parents[2]
FOLDER = STORED / RELEASE.folder
TABLES = {"user": (37, 5), "item": (20, 8), "country": (7, 3), "wide": (9, 12)}
TORCH_INPUTS = """
import sys, torch, torch.distributed.checkpoint as dcp
torch.manual_seed(0)
model = torch.nn.Module()
model.words, model.head = torch.nn.Embedding(6, 4), torch.nn.Linear(4, 6, bias=False)
model.head.weight = model.words.weight
state = {"first": torch.rand(6, 4), "second": torch.rand(6, 4)}
torch.save({"model": model.state_dict(), "mine": state}, f"{sys.argv[1]}/job.pt")
key = "ebc.embedding_bags.user.weight"
optimizer = {"state": {key: {"user.momentum1": torch.rand(6)}}}
state = {"model": {key: torch.rand(6, 8)}, "optim": optimizer}
dcp.save(state, checkpoint_id=f"{sys.argv[1]}/rowwise")
"""


def python(environment, *words):
    """Runs the Python of another environment, and returns what it prints."""
    words = [ROOT / f".venv-{environment}/bin/python", *words]
    return subprocess.check_output(
        words, cwd=ROOT, text=True, env=os.environ | {"KERAS_BACKEND": "jax"}
    )


def command(*words):
    from reshard.cli.main import main

    output = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        main(words)
    output.seek(0)
    return output.read()


def save_answers(name, answers):
    """One line to a case, with paths that start at stored/."""
    lines = [f"{json.dumps(case)}: {json.dumps(answer)}" for case, answer in answers.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    (FOLDER / f"{name}.json").write_text(text.replace(f"{STORED}/", ""))


def write_inputs():
    import tensorflow as tf
    from safetensors.numpy import save_file

    from tests.support.tf_job import Job

    inputs = STORED / INPUTS
    (inputs / "tied").mkdir(parents=True)
    (inputs / "old.txt").write_text("at\nbe\nch\nde\nes\nfr\n")
    (inputs / "new.txt").write_text("fr\nit\nat\nde\npt\n")
    random = np.random.default_rng(0)
    ids = {name: random.integers(rows, size=(64, 2)) for name, (rows, _) in TABLES.items()}
    np.savez_compressed(inputs / "ids.npz", **ids)
    np.save(inputs / "nan.npy", np.float32([[1, 2], [np.nan, 4], [5, np.inf]]))
    words = random.random((6, 4), np.float32)
    save_file({"embed.weight": words, "lm_head.weight": words}, inputs / "tied/model.safetensors")
    python("torch", "-c", TORCH_INPUTS, inputs)

    shutil.copy(ROOT / "tests/formats/keras/fixture/model.keras", inputs)
    (inputs / "keras.pbtxt").write_text('topology: "v6e-3"\n')
    (inputs / "keras.json").write_text('{"topology": "v6e-3", "optimizer": "adagrad"}\n')

    serving = tf.Module()
    serving.embedding = Job(None, tables=TABLES, optimizer=None).filled(seed=1)[0]
    serving.dense = tf.Variable(tf.zeros((3, 4)))
    tf.saved_model.save(serving, inputs / "export")

    (FOLDER / "layouts").mkdir()
    for suffix in ("pbtxt", "json", "binpb"):
        reshard.export_layouts(Job(4, 4, TABLES).embedding(), FOLDER / f"layouts/written.{suffix}")


def write_results(scratch):
    results = {}
    for name, options in RELEASE.requests.items():
        folder = FOLDER / "outputs" if name in RELEASE.outputs else scratch
        result = cases.convert(options, f"{folder}/{name}").destination
        found = json.loads(command("inspect", result, "--json"))
        results[name] = {
            "inspection": {field: found[field] for field in ("format", "tables", "stacks")},
            "digests": cases.digests(result),
        }
    save_answers("results", results)

    new_rows = {}
    for name, options in RELEASE.new_rows.items():
        new_rows[name] = cases.new_rows(cases.convert(options, f"{scratch}/new-{name}").destination)
    save_answers("new_rows", new_rows)


def write_interface():
    flags = {
        name: sorted(set(re.findall(r"^  (--[a-z-]+)", command(name, "--help"), re.MULTILINE)))
        for name in ("inspect", "convert", "verify", "fit", "diff")
    }
    described = {name: signatures.describe(name) for name in signatures.FUNCTIONS["dev"]}
    for environment in ("jax", "torch"):
        described |= json.loads(python(environment, "-m", signatures.__name__, environment))
    save_answers("signatures", described)
    keywords = {name: sorted(described[f"reshard.{name}"]["keywords"]) for name in (*flags, "open")}
    save_answers("interface", {"flags": flags, "keywords": keywords, "names": reshard.__all__})


def write_reports(scratch):
    reports = {}
    for name, words in RELEASE.reports.items():
        dst = f"{scratch}/report-{name}/ckpt"
        output = command(*(dst if word == "DST" else word for word in words), "--json")
        reports[name] = {"command": words, "report": json.loads(output.replace(dst, "DST"))}
    save_answers("reports", reports)


class StopsAfter:
    """An executor that runs some tasks, and on which the others fail."""

    def __init__(self, tasks):
        self._left = tasks

    def submit(self, job):
        future = Future()
        self._left -= 1
        if self._left < 0:
            future.set_exception(KeyboardInterrupt())
        else:
            future.set_result(job())
        return future


def press_ctrl_c_at_the_end(done, total):
    if done == total:
        raise KeyboardInterrupt


def write_interrupted(name, folder):
    options, half = RELEASE.interrupted[name], name.endswith("-half")
    cases.copy_inputs(folder)
    os.chdir(folder)
    stop = {"executor": StopsAfter(1)} if half else {"progress": press_ctrl_c_at_the_end}
    with contextlib.suppress(KeyboardInterrupt):
        cases.convert_here(options, **stop)
    shutil.copytree("out", FOLDER / "interrupted" / name)

    # The release itself must take the stored copy, in another folder, for its own work.
    cases.copy_inputs(folder / "replay")
    os.chdir("replay")
    shutil.copytree(FOLDER / "interrupted" / name, "out")
    report = cases.convert_here(options, resume=True)
    assert report.bytes_reused and (report.bytes_reused < report.bytes_to_move) == half, name
    os.chdir(STORED)


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    os.chdir(STORED)
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs()
        write_results(scratch)
        write_interface()
        write_reports(scratch)
        for name in RELEASE.interrupted:
            write_interrupted(name, Path(scratch, "interrupted", name))


if __name__ == "__main__":
    main()
