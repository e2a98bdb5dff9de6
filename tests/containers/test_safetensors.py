import json

import pytest


def entry(key="a", dtype="F32", shape=(2, 2), offsets=(0, 16)):
    return f'"{key}": ' + json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


MALFORMED = {
    "gap": (entry(shape=[2], offsets=[8, 16]), "gap"),
    "overlap": (f"{entry()}, {entry('b')}", "overlap"),
    "backwards": (f"{entry()}, {entry('b', offsets=[16, 0])}", "overlap"),
    "past the end": (entry(shape=[8], offsets=[0, 32]), "truncated"),
    "spare bytes": (entry(shape=[2], offsets=[0, 8]), "no tensor"),
    "wrong shape": (entry(shape=[2, 3]), "do not fit"),
    "negative shape": (entry(shape=[-2, -2]), "negative"),
    "fractional shape": (entry(shape=[2.0, 2]), "float"),
    "unknown dtype": (entry(dtype="F33"), "F33"),
    "key twice": (f"{entry()}, {entry()}", "twice"),
    "no offsets": ('"a": {"dtype": "F32"}', "data_offsets"),
    "entry is a list": ('"a": []', "damaged"),
    "metadata is no text": ('"__metadata__": {"a": 1}, ' + entry(), "int"),
    "record is no JSON": ('"__metadata__": {"reshard_tables": "{"}, ' + entry(), "reshard_tables"),
    "deep nesting": ('"a": ' + "[" * 100_000, "damaged"),
}


def write(path, fields):
    header = f"{{{fields}}}".encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    return path


@pytest.mark.parametrize(("fields", "fault"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_header_is_damage(cli, tmp_path, fields, fault):
    status, _, error = cli("inspect", write(tmp_path / "in.safetensors", fields))
    assert (status, "in.safetensors" in error, fault in error) == (3, True, True), error


def test_a_huge_header_is_not_allocated(cli, tmp_path):
    (tmp_path / "in.safetensors").write_bytes(b"\xff" * 20)
    status, _, error = cli("inspect", tmp_path / "in.safetensors")
    assert (status, "claims a header" in error) == (3, True)


def test_packed_dtypes_are_carried_over(cli, tmp_path):
    table, packed = entry("t", "F32", [1, 2], [0, 8]), entry("q", "F4", [4, 4], [8, 16])
    source, out = write(tmp_path / "no-suffix", f"{table}, {packed}"), tmp_path / "out.safetensors"
    assert cli("convert", source, out, "--table=t=t", "--resize=t=3", "--verify")[0] == 0
    assert b'"q":{"dtype":"F4","shape":[4,4]' in out.read_bytes()
