from decimal import Decimal

import pytest

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.orchestrator import Envelope, Price, Runtime, SetupError, Workflow, events
from earmark.orchestrator.testing import ScriptedModel

USUAL = Price("3", "15")


async def shares(envelope, price=USUAL):
    """What each role is first given, and what the planner is told, with a plan of four tasks."""
    heard, briefs = [], []
    planner = ScriptedModel(lambda prompt: briefs.append(prompt.task) or {"tasks": list("abcd")}, price=price)
    model = ScriptedModel(price=price)
    workflow = Workflow(Planner(planner), Worker(model), Synthesizer(model))
    result = await Runtime(listeners=[heard.append]).run(workflow, "Go.", envelope)
    assert result.status == "complete"
    return {event.agent: event.share for event in heard if isinstance(event, events.Spawned)}, "".join(briefs)


async def test_a_split_that_is_given_is_kept_exactly():
    split, _ = await shares(Envelope("1", planner="0.11", reserve="0.09", workers=8))
    workers = {f"worker-{n}": Decimal("0.10") for n in (1, 2, 3, 4)}
    assert split == {"planner": Decimal("0.11"), "synthesizer": Decimal("0.09"), **workers}


@pytest.mark.parametrize(
    ("total", "options", "advice"),
    [
        (None, {}, r"Envelope\.uncapped\(\)"),
        ("-1", {}, "zero or more"),
        (float("inf"), {}, "between"),
        ("2,50", {}, "ambiguous"),
        ("1", {"reserve": -1}, "reserve"),
        ("1", {"planner": "0.60", "reserve": "0.41"}, r"\$1\.0100, more than the budget of \$1\.0000"),
        ("1", {"workers": 0}, "at least 1"),
        ("1", {"workers": 2.5}, "whole number"),
    ],
)
def test_an_impossible_envelope_fails_at_construction(total, options, advice):
    with pytest.raises(ValueError, match=advice):
        Envelope(total, **options)


async def test_zero_is_a_real_cap_that_only_a_free_model_fits():
    paid, free = ScriptedModel(), ScriptedModel(price=Price(0, 0))
    assert (await Runtime().run(Agent(paid), "Go.", 0)).status == "failed"
    assert (await Runtime().run(Agent(free), "Go.", 0)).status == "complete"
    assert paid.calls == 0
    split, _ = await shares("0", Price(0, 0))
    assert set(split.values()) == {0}


def test_an_envelope_can_be_derived_from_a_subscription():
    assert Envelope.from_plan("$199", for_models=0.25, runs=40, headroom=1).total == Decimal("1.24")
    assert Envelope.from_plan(199, for_models=0.25, runs=40).total == Decimal("2.48")


@pytest.mark.parametrize("bad", [{"for_models": 25}, {"runs": 0}, {"headroom": 0.5}, {"for_models": float("nan")}])
def test_an_impossible_subscription_is_refused(bad):
    with pytest.raises(SetupError):
        Envelope.from_plan(199, **{"for_models": 0.25, "runs": 40, **bad})
