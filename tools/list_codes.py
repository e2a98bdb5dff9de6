"""Rewrites the manual's list of codes from the catalogue of remarks.

Usage: .venv-dev/bin/python tools/list_codes.py
"""

import re
from pathlib import Path

from reshard.remarks import catalogue

PAGE = Path(__file__).resolve().parents[1] / "docs/command-line.md"


def with_current_codes(page):
    for level in ("warning", "assumption", "change"):
        codes = dict.fromkeys(kind.code for kind in catalogue() if kind.level == level)
        row = f"| `{level}` | {' '.join(f'`{code}`' for code in codes)} |"
        page, found = re.subn(rf"^\| `{level}` \|.*$", row, page, flags=re.MULTILINE)
        if found != 1:
            raise SystemExit(f"{PAGE} needs one row for the level {level}, and has {found}.")
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_codes(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
