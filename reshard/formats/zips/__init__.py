"""Zip archives whose members are stored as they are, so that their rows can be read by range."""

from reshard.formats.zips.reading import Zip, open_zip, open_zips
from reshard.formats.zips.writing import zip_parts

__all__ = ["Zip", "open_zip", "open_zips", "zip_parts"]
