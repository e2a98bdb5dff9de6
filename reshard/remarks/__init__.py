"""What a report tells the user, as data. The modules beside `core` are the catalogue, by topic."""

from reshard.remarks.core import Kind, Level, Names, Remark, Remarks, catalogue

__all__ = ["Kind", "Level", "Names", "Remark", "Remarks", "catalogue"]
