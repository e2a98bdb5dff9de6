"""Our own layouts file, which describes a step that no spec does. Orbax ignores it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from fastcrc import crc32

from reshard import storage
from reshard.containers.orbax.stored import damaged
from reshard.errors import DamagedError, RefusedError
from reshard.layout.file import format_layouts, parse_layouts
from reshard.layout.table import TableLayout

LAYOUTS = "_reshard_layouts.pbtxt"
_CHECKSUM = re.compile(rb"# crc32c ([0-9a-f]{8})\n")


def encode(layouts: Mapping[str, Sequence[TableLayout]]) -> bytes:
    """Nothing else would show a changed digit, so a comment on the second line has a checksum."""
    # With a second entry, even a single embedding is named in the file.
    title, _, body = format_layouts({**layouts, "": []}).partition(b"\n")
    return b"%s\n# crc32c %08x\n%s" % (title, crc32.iscsi(body), body)


def read(step: str) -> Mapping[str, Sequence[TableLayout]]:
    path = f"{step}/{LAYOUTS}"
    data = storage.read_file(path)
    # Earlier releases wrote none.
    stated = _CHECKSUM.search(data)
    if stated and int(stated[1], 16) != crc32.iscsi(data[stated.end() :]):
        raise damaged(path, "it does not match the checksum on its second line")
    try:
        return parse_layouts(data, path)
    except RefusedError as error:
        raise DamagedError(str(error)) from error
