"""Describes the zip that `torch.save` writes."""

from __future__ import annotations

from collections.abc import Mapping

from reshard.containers.torch.zip_reader import PICKLE
from reshard.containers.zip import zip_parts
from reshard.model.output import Copy, Part, Rows


def archive_parts(
    pickle: bytes, contents: Mapping[str, bytes | Rows | Copy], first_part: int = 0
) -> list[Part]:
    """The parts of one archive, for a file that sums crc32 and has `first_part` parts before."""
    members = {PICKLE: pickle, "byteorder": b"little", **contents, "version": b"3\n"}
    return zip_parts({f"archive/{name}": [data] for name, data in members.items()}, first_part)
