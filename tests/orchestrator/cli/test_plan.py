import re
import socket

import pytest

EXAMPLE = ["--budget", "$2.50", "--planner", "0.40", "--reserve", "0.30", "--workers", 4, "--price", "$3/$15"]
EXAMPLE += ["--context", "20k", "--reply", "1,200"]


def test_the_example_is_printed_as_a_table(earmark):
    outcome = earmark("plan", *EXAMPLE)
    assert outcome.exit_code == 0
    assert re.search(r"each of 4 workers +\$0\.4500 +5\n", outcome.stdout)
    assert "Synthesis fits, with room" in outcome.stdout


def test_a_cache_price_adds_the_calls_with_caching(earmark):
    assert re.search(r"each of 4 workers +\$0\.4500 +5 +11\n", earmark("plan", *EXAMPLE, "--cache-read", "0.30").stdout)


def test_a_listed_model_needs_no_key_and_no_network(earmark, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It opened a connection."))
    plan = earmark("plan", "--budget", "2.50", "--model", "anthropic:claude-sonnet-4-6", "--json").json
    assert (plan["cost"], plan["fits"], plan["problems"]) == ("0.078", True, [])


def test_a_plain_budget_shows_what_workers_start_with_and_what_they_have_in_all(earmark):
    outcome = earmark("plan", "--budget", "2.50", "--price", "3/15", "--tasks", 4, "--min-calls", 7)
    assert outcome.exit_code == 0 and "each worker can make at least 7 calls" in outcome.stdout
    assert re.search(r"each of 2 workers +\$0\.\d+ +11\nall workers +\$2\.\d+ +30\n", outcome.stdout)
    assert re.search(r"told that the money pays for \d+ tasks", outcome.stdout)


def test_shares_that_are_fixed_must_each_pay_for_the_calls(earmark):
    arguments = ["plan", "--budget", "2.50", "--price", "3/15", "--min-calls", 12]
    assert [earmark(*arguments, *more).exit_code for more in ([], ["--no-rebalance"])] == [0, 1]


def test_a_budget_is_derived_from_a_subscription(earmark):
    arguments = ["plan", "--plan-price", "199", "--margin", "75%", "--runs", 40, "--price", "3/15"]
    assert "50.1% if every run spent its whole budget" in earmark(*arguments).stdout
    assert earmark(*arguments, "--json").json["budget"] == "2.48"
    plan = earmark(*arguments, "--headroom", 1, "--reserve", "0.50", "--json").json
    assert (plan["budget"], plan["reserve"]["usd"]) == ("1.24", "0.5")


def test_own_prices_are_used(earmark, tmp_path):
    (tmp_path / "own.toml").write_text('["openai-chat:llama"]\ninput = 1\noutput = 10\ncache_write = 1')
    plan = earmark("plan", "--budget", 1, "--model", "openai-chat:llama", "--prices", "own.toml", "--json").json
    assert (plan["cost"], plan["prices"]) == ("0.032", "override")


@pytest.mark.parametrize(
    ("more", "code"),
    [
        (["--min-calls", 5], 0),
        (["--min-calls", 6], 1),
        (["--min-calls", 6, "--json"], 1),
        (["--min-calls", 1, "--reserve", "0.05"], 1),
        (["--reserve", "0.05"], 0),
    ],
)
def test_only_a_limit_makes_a_plan_that_does_not_fit_fail(earmark, more, code):
    assert earmark("plan", *EXAMPLE, *more).exit_code == code


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--price 3/15", "Give a budget"),
        ("--budget 1", "Name a model"),
        ("--budget 1 --runs 40 --price 3/15", "not both"),
        ("--plan-price 199 --runs 40 --price 3/15", "also takes --margin"),
        ("--plan-price 199 --margin 0.75 --runs 40 --price 3/15", "could mean 75% or 0.75%"),
        ("--plan-price 199 --margin 100% --runs 40 --price 3/15", "nothing for models"),
        ("--plan-price 199 --margin 75 --runs 40 --headroom nan --price 3/15", "headroom of 1 or more"),
        ("--budget 1 --price 3", "like --price 3/15"),
        ("--budget 1 --price 3/15 --reply 1.200", "is ambiguous"),
        ("--budget 1 --planner 2 --price 3/15", "more than the budget"),
        ("--budget 1 --model claude-sonnet-5-6", "anthropic:claude-sonnet-5-6"),
        ("--budget 1 --model openai:gpt-6-luna --cache-read 1", "goes with --price"),
    ],
)
def test_bad_input_is_one_sentence(earmark, arguments, said):
    outcome = earmark("plan", *arguments.split())
    assert (outcome.exit_code, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert said in outcome.stderr
