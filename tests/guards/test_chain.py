from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.guards import Action, Call, Chain, History, Limits, Refusal
from earmark.orchestrator import RunNotPermitted, Runtime
from earmark.orchestrator.testing import ScriptedModel, use

HOLD, LESS = Decimal("0.093"), Decimal("0.06")


def repeats(times):
    history = History()
    for _ in range(times):
        history.record([Action("look", "{}", "the same")])
    return history.turns


async def code(call, guards=(), **limits):
    refusal = await Chain(Limits(**limits), guards).check(call)
    return refusal and refusal.code


async def test_each_guard_speaks_only_when_those_before_it_agree():
    objections = {
        "unknown_model_pricing": {"unpriced": Refusal("unknown_model_pricing")},
        "effort_not_allowed": {"effort": "ultra"},
        "call_budget_exceeded": {"worst_case": Decimal(2)},
        "agent_budget_exceeded": {"agent_remaining": LESS},
        "workflow_budget_exceeded": {"workflow_remaining": LESS},
        "max_steps_exceeded": {"step": 100},
        "retry_storm": {"attempt": 1, "retries": 8},
        "prompt_loop": {"turns": repeats(4)},
        "no_progress": {"idle_steps": 12},
        "first_custom": {"prompt": "DRAFT"},
        "second_custom": {"tenant": "banned"},
    }
    guards = [
        lambda call: Refusal("first_custom") if call.prompt else None,
        lambda call: Refusal("second_custom") if call.tenant else None,
    ]
    for expected in [*objections, None]:
        facts = {name: value for each in objections.values() for name, value in each.items()}
        assert await code(Call(**{"worst_case": HOLD, **facts}), guards, max_call_usd="1") == expected
        objections.pop(expected, None)


@pytest.mark.parametrize(
    ("limits", "allowed", "refused", "reason"),
    [
        ({"max_effort": "medium"}, {"effort": "medium"}, {"effort": "high"}, "effort_not_allowed"),
        ({}, {"effort": "max"}, {"effort": "ultra"}, "effort_not_allowed"),
        ({"max_effort": "ultra"}, {"effort": "ultra"}, {"effort": "heroic"}, "effort_not_allowed"),
        ({"max_call_usd": "0.06"}, {"worst_case": LESS}, {"worst_case": HOLD}, "call_budget_exceeded"),
        ({"max_call_usd": 0}, {"worst_case": Decimal(0)}, {}, "call_budget_exceeded"),
        ({}, {"agent_remaining": HOLD}, {"agent_remaining": Decimal(0)}, "agent_budget_exceeded"),
        ({}, {"workflow_remaining": HOLD}, {"workflow_remaining": Decimal(0)}, "workflow_budget_exceeded"),
        ({"max_steps": 3}, {"step": 2}, {"step": 3}, "max_steps_exceeded"),
        ({"max_retries": 3}, {"attempt": 1, "retries": 2}, {"attempt": 1, "retries": 3}, "retry_storm"),
        ({"max_run_retries": 3}, {"attempt": 1, "run_retries": 2}, {"attempt": 1, "run_retries": 3}, "retry_storm"),
        ({}, {"attempt": 0, "retries": 999}, {"attempt": 1, "retries": 999}, "retry_storm"),
        ({"max_repeats": 5}, {"turns": repeats(4)}, {"turns": repeats(5)}, "prompt_loop"),
        ({"max_idle_steps": 3}, {"idle_steps": 2}, {"idle_steps": 3}, "no_progress"),
    ],
)
async def test_a_guard_allows_its_limit_and_refuses_beyond_it(limits, allowed, refused, reason):
    assert await code(Call(**{"worst_case": HOLD, **allowed}), **limits) is None
    assert await code(Call(**{"worst_case": HOLD, **refused}), **limits) == reason


async def test_a_refusal_gives_the_figures_and_the_remedy():
    refusal = await Chain().check(Call("worker-2", worst_case=HOLD, agent_remaining=LESS))
    assert str(refusal) == (
        "worker-2 needs up to $0.0930 for its next call and has $0.0600 left; give it a larger share."
    )


@pytest.mark.parametrize("name", ["", "OverQuota", "over quota", "x" * 65, "ok\n", None])
def test_a_malformed_code_fails_where_it_is_written(name):
    with pytest.raises(ValueError, match="not a reason code"):
        Refusal(name)


def no_drafts(call):
    return Refusal("draft_in_prompt") if "DRAFT" in call.prompt else None


async def no_drafts_later(call):
    return no_drafts(call)


class NoDrafts:
    def __call__(self, call):
        return no_drafts(call)


class NoDraftsLater:
    async def __call__(self, call):
        return no_drafts(call)


@pytest.mark.parametrize("guard", [no_drafts, no_drafts_later, NoDrafts(), NoDraftsLater()])
async def test_a_custom_guard_is_a_function_or_an_object_sync_or_async(guard):
    model = ScriptedModel()
    async with Runtime(guards=[guard]).envelope("1") as run:
        with pytest.raises(RunNotPermitted) as refused:
            await run.call(model, "A DRAFT")
        assert (refused.value.reason, model.calls, run.spent) == ("draft_in_prompt", 0, 0)
        assert (await run.call(model, "The final text")).text == "Scripted reply."


@pytest.mark.parametrize(("guard", "cause"), [(lambda call: 1 / 0, ZeroDivisionError), (lambda call: False, None)])
async def test_a_broken_guard_refuses_the_call(guard, cause):
    model = ScriptedModel()
    async with Runtime(guards=[guard]).envelope("1") as run:
        with pytest.raises(RunNotPermitted) as refused:
            await run.call(model, "Hello")
    assert (refused.value.reason, model.calls) == ("guard_failed", 0)
    assert type(refused.value.__cause__) is (cause or type(None))


async def test_a_guard_sees_instructions_and_tool_results_on_every_api(serve, model):
    async def read() -> str:
        return "a DRAFT"

    sim, runtime = await serve([use("read"), "Done."], guards=[no_drafts])

    told = await runtime.run(Agent(model, instructions="Polish this DRAFT."), "Go.", "1")
    shown = await runtime.run(Agent(model, tools=[read]), "Go.", "1")

    assert [result.agents[0].stop_reason for result in (told, shown)] == ["draft_in_prompt"] * 2
    assert len(sim.exchanges) == 1


async def test_a_guard_is_told_who_is_calling_and_what_is_left():
    seen = []
    async with (
        Runtime(guards=[seen.append]).envelope("2.50", tenant="acme", feature="report", run_id="r1") as run,
        run.child("team", usd="1") as team,
        team.child("writer", usd="0.40") as writer,
    ):
        await writer.call(ScriptedModel(), "Hello", max_tokens=100, effort="low")

    [call] = seen
    assert (call.agent, call.parent) == ("team/writer", "team")
    assert (call.run_id, call.tenant, call.feature) == ("r1", "acme", "report")
    assert (call.model, call.effort, call.prompt, call.step, call.attempt) == ("scripted", "low", "Hello", 0, 0)
    assert (call.agent_remaining, call.workflow_remaining) == (Decimal("0.40"), Decimal("2.50"))
    assert call.worst_case == Decimal(call.input_bound * 3 + 100 * 15) / 10**6 == run.calls[0].worst_case


async def test_custom_guards_add_to_the_built_in_ones():
    result = await Runtime(guards=[lambda call: None]).run(Agent(ScriptedModel()), "Go.", "0.001")
    assert result.agents[0].stop_reason == "workflow_budget_exceeded"
