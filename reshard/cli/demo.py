"""Runs the three commands on a small checkpoint that TensorFlow's TPUEmbeddingV2 wrote."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
from importlib import resources

from reshard import storage
from reshard.cli import commands, terminal
from reshard.errors import RefusedError


def demo(folder: str | None) -> int:
    with contextlib.ExitStack() as cleanup:
        root = storage.normalize(folder or cleanup.enter_context(tempfile.TemporaryDirectory()))
        source, target = f"{root}/v5p-8/ckpt-1000", f"{root}/v6e-16/ckpt-1000"
        if storage.children(f"{root}/v5p-8") or storage.children(f"{root}/v6e-16"):
            raise RefusedError(f"{root} already has v5p-8 or v6e-16. Give the demo another folder.")
        for file in resources.files("reshard.cli").joinpath("demo_checkpoint").iterdir():
            storage.put(f"{root}/v5p-8/{file.name}", file.read_bytes())
        _announce("inspect", source)
        commands.inspect(source, json=False, layouts=False, rows=None)
        _announce("convert", source, target, "--to", "v6e-16")
        commands.convert(source, target, json=False, to="v6e-16")
        _announce("verify", source, target)
        return commands.verify(source, target, json=False)


def _announce(*words: str) -> None:
    terminal.say()
    terminal.say(f"$ reshard-checkpoint {shlex.join(words)}")
