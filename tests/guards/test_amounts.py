import decimal
from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.guards._amounts import dollars, parse_usd
from earmark.orchestrator import Price, Runtime
from earmark.orchestrator.testing import Say, ScriptedModel


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((typed, "2.50") for typed in ("2.50", "$2.50", " $ 2.5 ", 2.5, Decimal("2.50"))),
        (0.1, "0.1"),
        (".5", "0.5"),
        (3, "3"),
        ("0", "0"),
        ("$1,200.50", "1200.50"),
        ("1,000,000", "1000000"),
    ],
)
def test_an_amount_is_read_as_it_was_meant(typed, meant):
    assert parse_usd(typed) == Decimal(meant)


@pytest.mark.parametrize(
    "typed",
    ["", "$", "-1", -0.01, "nan", float("nan"), float("inf"), Decimal("sNaN"), "€2", "2.50.1", "1e3", True, None, [1]],
)
def test_what_is_not_an_amount_is_refused_by_name(typed):
    with pytest.raises(ValueError, match="The budget"):
        parse_usd(typed, "budget")


@pytest.mark.parametrize("typed", ["2,50", "1,200", "1.200,50"])
def test_a_comma_that_could_be_a_decimal_point_is_refused(typed):
    with pytest.raises(ValueError, match="ambiguous"):
        parse_usd(typed)


@pytest.mark.parametrize(
    ("amount", "text"), [("0", "$0.0000"), ("2.5", "$2.5000"), ("0.09301", "$0.0931"), ("1e-9", "$0.000001")]
)
def test_an_amount_is_shown_rounded_up_and_never_as_nothing(amount, text):
    assert dollars(Decimal(amount)) == text


async def test_the_hosts_decimal_context_does_not_round_money():
    model = ScriptedModel([Say("Hi", input_tokens=123, output_tokens=4567)], price=Price("3", "15"))
    with decimal.localcontext(prec=2, rounding=decimal.ROUND_DOWN):
        result = await Runtime().run(Agent(model), "Go.", "1.2345")
        figures = result.budget, result.spent, result.measured
    assert figures == (Decimal("1.2345"), Decimal("0.068874"), Decimal("0.068874"))
