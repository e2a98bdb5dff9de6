"""Writes the index of a 10 TB checkpoint, over data files that are all holes."""

import os
import sys

from reshard.api import conversion
from reshard.api.keywords import make_request
from reshard.resolve.sources import read_checkpoint
from reshard.resolve.target import resolve
from reshard.storage import local
from tools.benchmarks.harness import ROOT

TABLES, BYTES, WIDTHS = 1000, 10**13, (16, 32, 64, 128, 256)

demo = read_checkpoint(ROOT / "reshard/cli/demo_checkpoint")
widths = {f"t{index:03}": WIDTHS[index % len(WIDTHS)] for index in range(TABLES)}
request = make_request(
    {
        "to": "v5p-2048",
        "drop": [table.name for table in demo.tables],
        "add": {name: (BYTES // (TABLES * 12 * width), width) for name, width in widths.items()},
        "optimizer": "adam",
    },
)
output = conversion.describe_output(resolve(request, demo), request, sys.argv[1])
for file in output.files:
    local.create(file.path, 0)
    os.truncate(file.path, file.size)
    with local.LocalStore().writer({}) as writer:
        for part, offset in zip(file.parts, file.offsets, strict=False):
            if isinstance(part, bytes):
                writer.write(file.path, offset, memoryview(part))
output.commit(lambda file, index: 0)
