"""Every duration has one syntax, wherever it is written."""

import pytest

from kvloom.core.parsing import parse_timeout, parse_ttl
from kvloom.core.urls import Url


@pytest.mark.parametrize("parse", [parse_timeout, parse_ttl])
@pytest.mark.parametrize(
    ("written", "seconds"), [("1500ms", 1.5), ("90s", 90), ("2m", 120), ("1.1h", 3960), (" 1 D ", 86_400), (2.5, 2.5)]
)
def test_timeouts_and_lifetimes_take_the_same_units(parse, written, seconds):
    assert parse(written) == seconds
    assert parse(parse(written)) == seconds


def test_timeouts_and_lifetimes_differ_only_in_their_bounds():
    assert parse_timeout("500ms") == 0.5
    with pytest.raises(ValueError, match="from 1s to 365000d"):
        parse_ttl("500ms")

    assert parse_ttl("7d") == 7 * 86_400
    with pytest.raises(ValueError, match="to 1d"):
        parse_timeout("7d")


def test_a_urls_options_take_the_same_units():
    url = Url.parse("redis://127.0.0.1?timeout=2m&ttl=1500ms")
    assert url.timeout == 120
    assert url.option("ttl", parse_ttl) == 1.5
