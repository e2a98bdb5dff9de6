"""What a report tells the user, as data. The modules beside `core` are the catalogue, by topic."""

from reshard.remarks.core import Kind, Level, Listed, Remark, Remarks, catalogue

__all__ = ["Kind", "Level", "Listed", "Remark", "Remarks", "catalogue"]
