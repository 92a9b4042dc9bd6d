import socket

import pytest

from earmark.orchestrator._budget import pricelist
from earmark.orchestrator.cli.options import default_prices


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It opened a connection."))


def words(outcome):
    return " ".join(outcome.stdout.split())


def own(text):
    default_prices().parent.mkdir(parents=True)
    default_prices().write_text(text)


def test_a_model_is_shown_with_its_thresholds_window_and_the_age_of_the_list(earmark):
    shown = words(earmark("prices", "claude-haiku-5-5"))
    assert "standard up to 100,000 $0.10 $0.50 $0.01 $0.125 $0.20 standard over 100,000 $0.50 $2.50" in shown
    assert "Window 1,000,000 tokens" in shown and "Age up to" in shown


def test_json_has_exact_rates(earmark):
    told = earmark("prices", "anthropic:claude-sonnet-4-6", "--json").json
    (model,) = told["models"]
    assert (model["bands"][0]["cache_write"], model["source"]) == ("3.75", told["list"]["source"])


def test_all_lists_the_models_that_can_be_used(earmark):
    names = [model["model"] for model in earmark("prices", "--all", "--json").json["models"]]
    assert "openai:gpt-6-luna" in names and not any("whisper" in name for name in names)


def test_an_own_price_is_marked_and_set_against_the_listed_one(earmark):
    own('["anthropic:claude-sonnet-4-6"]\ninput = 2.7\noutput = 13.5')
    assert "anthropic:claude-sonnet-4-6 $2.70 $13.50 yours" in words(earmark("prices"))
    assert "Replaces the list's $3.00/$15.00" in words(earmark("prices", "claude-sonnet-4-6"))


def test_a_name_in_the_file_stays_text(earmark):
    own('["openai-chat:\\u001b[2J[red]x"]\ninput = 0\noutput = 0')
    assert "\ufffd[2J[red]x" in earmark("prices").stdout


def test_a_name_without_its_prefix_is_traced_to_the_file(earmark):
    own("[llama]\ninput = 0\noutput = 0")
    outcome = earmark("prices")
    assert outcome.exit_code == 2 and "prices.toml: The model 'llama' needs one of the prefixes" in outcome.stderr


@pytest.mark.parametrize("command", ["prices", "plan --budget 1 --model openai:gpt-6-luna"])
def test_a_stale_list_is_warned_of_beside_the_json(earmark, monkeypatch, command):
    monkeypatch.setattr(pricelist, "STALE_DAYS", -1)
    outcome = earmark(*command.split(), "--json")
    assert outcome.exit_code == 0 and outcome.json and "earmark prices --update" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("gpt-6-lunna", "closest is gpt-6-luna"),
        ("openai:whisper-1", "more than its text tokens"),
        ("--url http://127.0.0.1/", "needs --update"),
        ("--all sonnet", "--all"),
        ("--prices missing.toml", "missing.toml: No such file"),
    ],
)
def test_bad_input_is_one_sentence(earmark, arguments, said):
    outcome = earmark("prices", *arguments.split())
    assert (outcome.exit_code, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert said in outcome.stderr
