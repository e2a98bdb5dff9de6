import re

from reshard.remarks import Listed, Remarks, catalogue
from reshard.remarks.core import warning

KIND = warning("example", "Table {table} has {tensors} and {extra}, in {rows:,} rows.")


def test_a_remark_knows_what_it_is_about():
    keys = [f"k{n}" for n in range(20)]
    remark = KIND(table="user", tensors=keys, extra=Listed(["x"]), rows=1000)
    assert (remark.tables, remark.tensors) == (("user",), tuple(keys))
    assert remark.message.endswith("'k7' and 12 more and 'x', in 1,000 rows.")
    assert "'k3' and 16 more" in remark.brief


def test_each_remark_is_collected_once():
    remarks = [KIND(table=name, extra="", rows=1) for name in "aba"]
    assert list(Remarks(remarks)) == remarks[:2]


def test_each_kind_has_a_plain_code():
    kinds = catalogue()
    assert "may-follow" in {kind.code for kind in kinds}
    assert [kind for kind in kinds if not re.fullmatch(r"[a-z]+(-[a-z]+)*", kind.code)] == []
