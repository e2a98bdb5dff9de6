"""Writes a checkpoint's index over data files that are all holes. Usage: dlrm|10TB PREFIX"""

import os
import sys

from reshard.api import conversion
from reshard.api.keywords import make_request
from reshard.resolve.sources import read_checkpoint
from reshard.resolve.target import resolve
from reshard.storage import local
from tools.benchmarks import dlrm
from tools.benchmarks.harness import ROOT

TABLES, BYTES, WIDTHS = 1000, 10**13, (16, 32, 64, 128, 256)

demo = read_checkpoint(ROOT / "reshard/cli/demo_checkpoint")
widths = {f"t{index:03}": WIDTHS[index % len(WIDTHS)] for index in range(TABLES)}
shapes = {name: (BYTES // (TABLES * 12 * width), width) for name, width in widths.items()}
MODELS = {
    "10TB": {"to": "v5p-2048", "add": shapes, "optimizer": "adam"},
    "dlrm": {"to": "v5p-64", "add": dlrm.shapes()},
}
request = make_request({"drop": [table.name for table in demo.tables], **MODELS[sys.argv[1]]})
output = conversion.describe_output(resolve(request, demo), request, sys.argv[2])
for file in output.files:
    local.create(file.path, 0)
    os.truncate(file.path, file.size)
    with local.LocalStore().writer({}) as writer:
        for part, offset in zip(file.parts, file.offsets, strict=False):
            if isinstance(part, bytes):
                writer.write(file.path, offset, memoryview(part))
output.commit(lambda file, index: 0)
