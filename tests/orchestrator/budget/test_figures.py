from decimal import Decimal

import pytest

from earmark.orchestrator import SetupError
from earmark.orchestrator._budget.figures import parse_percent, parse_tokens


@pytest.mark.parametrize(
    "typed", ["1200", "1,200", " 1 200 ", "1\u202f200", "1_200", "1.2k", "1.2 K tokens", "0.0012M"]
)
def test_tokens_are_read_as_people_type_them(typed):
    assert parse_tokens(typed, "--reply") == 1_200


@pytest.mark.parametrize("typed", ["1.200", "20.000", "1,2k", "12,00", "1.5", "0", "-5", "", "k", "1e3", "9" * 5_000])
def test_unclear_token_counts_are_refused(typed):
    with pytest.raises(SetupError, match=r"^--reply .* write it"):
        parse_tokens(typed, "--reply")


@pytest.mark.parametrize(
    ("typed", "fraction"),
    [("75%", "0.75"), ("75", "0.75"), ("72.5 %", "0.725"), ("0.5%", "0.005"), ("5 percent", "0.05")],
)
def test_percentages_are_read_as_people_type_them(typed, fraction):
    assert parse_percent(typed, "--margin") == Decimal(fraction)


@pytest.mark.parametrize("typed", ["0.75", ".75", "1", "101%", "-5%", "72,5%", "75%%", "most"])
def test_unclear_percentages_are_refused(typed):
    with pytest.raises(SetupError, match=r"^--margin .* write it"):
        parse_percent(typed, "--margin")
