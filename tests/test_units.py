import pytest

from reshard.errors import RefusedError
from reshard.units import parse_count, parse_size


@pytest.mark.parametrize("text", ["2000000", "2_000_000", "2,000,000", "2M", "2m", "2e6", "2000k"])
def test_counts(text):
    assert parse_count(text, "--resize") == 2_000_000


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "1,5", "2MB", "ten", "1.0005k", True])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(RefusedError, match="--resize"):
        parse_count(text, "--resize")


@pytest.mark.parametrize("text", ["512mb", "512MiB", "512 M", "0.5G", "536_870_912", 1 << 29])
def test_sizes(text):
    assert parse_size(text, "--memory") == 512 << 20
