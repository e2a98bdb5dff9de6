from collections.abc import Mapping

from reshard.model.checkpoint import Checkpoint
from reshard.remarks import Remark
from reshard.remarks.requests import UNUSED_FLAG
from reshard.resolve.request import Request


def idle_warnings(request: Request, reasons: Mapping[str, str | bool]) -> list[Remark]:
    return [UNUSED_FLAG(flag=f, reason=r) for f, r in reasons.items() if r and f in request.given]


def for_source(source: Checkpoint) -> dict[str, str | bool]:
    return {"--source-layouts": not source.used_given_layouts and f"{source.path} needs none"}
