"""Has release 4acf160 write stored/. Never run it with later code: that would pin nothing.

It needs TensorFlow, which writes the source. From the root of the repository:

    git worktree add ../released 4acf160
    cp -r tests/released ../released/tests/
    (cd ../released && tools/setup dev && .venv-dev/bin/python -m tests.released.make)

The result is ../released/tests/released/stored.
"""

import contextlib
import io
import json
import os
import re
import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path

import numpy as np

import reshard
from tests.released import cases
from tests.released.cases import SOURCE, STORED

TABLES = {"user": (37, 5), "item": (20, 8), "country": (7, 3), "wide": (9, 12)}


def command(*words):
    from reshard.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(words)
    return output.getvalue()


def save_answers(name, answers):
    """One line to a case, with paths that start at stored/."""
    lines = [f"{json.dumps(case)}: {json.dumps(answer)}" for case, answer in answers.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    Path(f"{name}.json").write_text(text.replace(f"{STORED}/", ""))


def write_inputs():
    import tensorflow as tf

    from tests.support.tf_job import Job

    dense = tf.Variable(tf.reshape(tf.range(12.0), (3, 4)))
    values = Job(2, 2, TABLES).save(SOURCE, dense=dense, step=tf.Variable(7))
    np.savez_compressed(
        "source.npz",
        **{f"{t}/{slot}": cells for t, slots in values.items() for slot, cells in slots.items()},
    )
    np.save("row_map.npy", np.array([19, -1, 0, 3, 3, -1, 12]))

    os.mkdir("layouts")
    for suffix in ("pbtxt", "json", "binpb"):
        reshard.export_layouts(Job(4, 4, TABLES).embedding(), f"layouts/written.{suffix}")

    step = reshard.convert(SOURCE, "orbax-no-spec", format="orbax", to="v6e-1").destination
    Path("orbax.pbtxt").write_text(command("inspect", step, "--layouts"))
    shutil.rmtree(f"{step}/embedding_spec")
    metadata = Path(step, "_CHECKPOINT_METADATA")
    record = json.loads(metadata.read_text())
    del record["item_handlers"]["embedding_spec"]
    metadata.write_text(json.dumps(record))


def write_results(scratch):
    results = {}
    for name, options in cases.REQUESTS.items():
        folder = "outputs" if name in cases.OUTPUTS else scratch
        result = cases.convert(options, f"{folder}/{name}/result").destination
        found = json.loads(command("inspect", result, "--json"))
        results[name] = {
            "inspection": {field: found[field] for field in ("format", "tables", "stacks")},
            "digests": cases.digests(result),
        }
    save_answers("results", results)

    new_rows = {}
    for name, options in cases.NEW_ROWS.items():
        new_rows[name] = cases.new_rows(cases.convert(options, f"{scratch}/{name}").destination)
    save_answers("new_rows", new_rows)


def write_interface():
    from reshard.api.options import ConvertOptions, SourceOptions, VerifyOptions

    flags = {
        name: sorted(set(re.findall(r"^  (--[a-z-]+)", command(name, "--help"), re.MULTILINE)))
        for name in ("inspect", "convert", "verify")
    }
    takes = {"open": SourceOptions, "convert": ConvertOptions, "verify": VerifyOptions}
    keywords = {name: sorted(options.__annotations__) for name, options in takes.items()}
    save_answers("interface", {"flags": flags, "keywords": keywords, "names": reshard.__all__})


def write_reports(scratch):
    commands = {
        "inspect": ["inspect", SOURCE],
        "rows": ["inspect", SOURCE, "--rows", "user:0,36", "--rows", "wide:8"],
        "layouts": ["inspect", SOURCE, "--layouts"],
        "convert": ["convert", SOURCE, "DST", "--to", "v6e-4", "--verify"],
        "dry-run": ["convert", SOURCE, "DST", "--to", "unsharded", "--dry-run"],
        "checked": ["verify", SOURCE],
        "different": ["verify", SOURCE, "outputs/tf/result", *cases.as_flags(cases.EDITS)[:-2]],
    }
    reports = {}
    for name, words in commands.items():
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
    options, half = cases.INTERRUPTED[name], name.endswith("-half")
    cases.copy_inputs(folder)
    os.chdir(folder)
    stop = {"executor": StopsAfter(1)} if half else {"progress": press_ctrl_c_at_the_end}
    with contextlib.suppress(KeyboardInterrupt):
        cases.convert_here(options, **stop)
    shutil.copytree("out", STORED / "interrupted" / name)

    # The release itself must take the stored copy, in another folder, for its own work.
    cases.copy_inputs(folder / "replay")
    os.chdir("replay")
    shutil.copytree(STORED / "interrupted" / name, "out")
    report = cases.convert_here(options, resume=True)
    assert report.bytes_reused and (report.bytes_reused < report.bytes_to_move) == half, name
    os.chdir(STORED)


def main():
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    os.chdir(STORED)
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs()
        write_results(scratch)
        write_interface()
        write_reports(scratch)
        for name in cases.INTERRUPTED:
            write_interrupted(name, Path(scratch, "interrupted", name))


if __name__ == "__main__":
    main()
