import os
import pickle
import zipfile

import pytest

from reshard.containers.torch.pickler import Extended, Pickle, Repeated


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return path


def test_a_pickle_never_runs(cli, tmp_path):
    pickled = pickle.dumps({"weight": Command(tmp_path / "ran")})
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickled)
    assert cli("inspect", tmp_path / "dcp")[0] == 3
    source = save(tmp_path / "in.pt", pickled)
    assert cli("convert", source, tmp_path / "out.pt", "--add=new=3x4", "--verify")[0] == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pickled", "status"),
    [
        pytest.param(b"\x80\x04\x8e" + b"\xff" * 7 + b"\x0f.", 3, id="huge bytes"),
        pytest.param(b"\x80\x02}r\xff\xff\xff\xff.", 0, id="huge memo index"),
        pytest.param(b"\x80\x02]q\0h\0a.", 0, id="a list in itself"),
        pytest.param(b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", 2, id="deep lists"),
        pytest.param(b"\x80\x02})" + b"q\0h\0\x86" * 80 + b"Ns.", 3, id="doubling key"),
    ],
)
def test_a_pickle_cannot_run_up_costs(cli, tmp_path, pickled, status):
    assert cli("inspect", save(tmp_path / "in.pt", pickled))[0] == status


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_python_loads_a_run_as_separate_entries(count):
    def entry(name, size):
        return [name, {"100%": [size], "unit": ("%b", "bytes")}]

    rows = [(f"é%s{n}", 37 << 12 * n) for n in range(count)]
    value = [Extended({"first": "unit"}, [Repeated(entry, rows)]), "100%", {"after": "unit"}]
    expected = {"first": "unit"} | dict(entry(*row) for row in rows)
    assert pickle.loads(Pickle(value).data) == [expected, "100%", {"after": "unit"}]
