"""Runs the commands of docs/recipes.md as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

_PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(section.split("\n", 1) for section in _PAGE.split("\n## ")[1:])


def run_recipe(heading, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    blocks = re.findall(r"```(sh|python)\n(.*?)```", RECIPES[heading], re.DOTALL)
    assert blocks
    for language, code in blocks:
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        subprocess.run(command, check=True, cwd=folder, env=os.environ | {"PATH": path})
