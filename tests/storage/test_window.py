import io

import pytest

from reshard import storage
from reshard.storage.window import Window


def test_a_window_shows_only_its_own_bytes(tmp_path):
    (path := tmp_path / "file").write_bytes(b"0123456789")
    with storage.store_for(str(path)).reader() as reader:
        window = Window(reader, str(path), 2, 5)
        assert (window.read(2), window.tell(), window.read()) == (b"23", 2, b"456")
        assert (window.seek(-1, io.SEEK_END), window.read(9)) == (4, b"6")
        assert (window.seek(7), window.read(1)) == (7, b"")
        with pytest.raises(OSError, match="before its own start"):
            window.seek(-6, io.SEEK_END)
