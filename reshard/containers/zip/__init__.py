"""Zip archives whose members are stored as they are, so that their rows can be read by range."""

from reshard.containers.zip.reading import Zip, open_zip, open_zips
from reshard.containers.zip.writing import zip_parts

__all__ = ["Zip", "open_zip", "open_zips", "zip_parts"]
