import pytest

from earmark.agents import Agent, Approve, Planner, Synthesizer, Worker, tool
from earmark.guards import Refusal, ReplyGuard, ToolGuard
from earmark.orchestrator import ReplyRefused, RunNotPermitted, Runtime, SetupError, Workflow, events
from earmark.orchestrator.testing import Say, ScriptedModel, use


def noting(seen):
    return lambda call: seen.append(call.agent)


@ReplyGuard
async def no_secrets(reply):
    return Refusal("secret_in_reply", "It named a secret.") if "SECRET" in reply.text else None


@ToolGuard
def small_refunds(use):
    return Refusal("too_much", "At most $50.") if use.arguments["usd"] > 50 else None


def refunding(paid, **options):
    @tool(**options)
    def refund(usd: int) -> str:
        paid.append(usd)
        return "Refunded."

    return refund


async def test_an_agents_guards_are_its_own_and_a_runs_are_everyones():
    own, run = [], []
    helper, successor = Agent(ScriptedModel(), name="helper"), Agent(ScriptedModel(), name="next")

    class Lead(Agent):
        guards = (noting(own),)

    model = ScriptedModel([use("helper", task="Help."), use("hand_over_to_next")])
    runtime = Runtime()
    await runtime.run(Lead(model, tools=[helper.as_tool()], handoffs=[successor]), "Go.", "9", guards=[noting(run)])
    await runtime.run(helper, "Another run.", "9")
    assert own == ["lead"] * 2 and run == ["lead", "lead/helper", "lead", "lead"]


async def test_a_branchs_guards_reach_all_below_it_and_nothing_beside_it():
    model, refuse = ScriptedModel(), lambda call: Refusal("closed_today")
    async with Runtime().envelope("9") as run:
        async with run.child("guarded", guards=[refuse]) as child:
            assert (await child.run(Agent(model, max_steps=3), "Go.")).stop_reason == "closed_today"
            with pytest.raises(RunNotPermitted):
                await child.call(model, "Go.")
        assert (await run.run(Agent(model), "Go.", guards=[refuse])).stop_reason == "closed_today"
        assert model.calls == 0 and (await run.run(Agent(model), "Go.")).completed


async def test_a_guard_outside_a_list_is_a_setup_error():
    with pytest.raises(SetupError, match="guards of agent must be a list"):
        await Runtime().run(Agent(ScriptedModel(), guards=no_secrets), "Go.", "1")


async def test_a_refused_tool_call_is_not_run_charged_or_put_to_a_person():
    paid, asked = [], []
    model = ScriptedModel([use("refund", usd="900"), use("refund", usd=20), use("refund", usd=30), "Done."])

    def approver(approval):
        asked.append(usd := approval.arguments["usd"])
        return Approve({"usd": 800} if usd == 20 else None)

    agent = Agent(model, tools=[refunding(paid, approval=True, usd="0.01")], guards=[small_refunds])
    result = await Runtime().run(agent, "Go.", "1", approver=approver)
    assert paid == [30] and asked == [20, 30] and [call.kind for call in result.calls].count("tool") == 1
    assert result.messages[2].results[0].text == "The call was refused (too_much). At most $50."


@pytest.mark.parametrize("kind", [ToolGuard, ReplyGuard])
@pytest.mark.parametrize("rule", [lambda facts: 1 / 0, lambda facts: True])
async def test_a_guard_that_breaks_fails_closed(kind, rule):
    agent = Agent(ScriptedModel([use("refund", usd=5), "Done."]), tools=[refunding(paid := [])])
    result = await Runtime().run(agent, "Go.", "1", guards=[kind(rule)])
    assert (paid, result.output, result.agents[0].stop_reason) == ([], None, "guard_failed")


async def test_a_refused_reply_is_paid_for_and_reaches_nobody(serve, model):
    leak = Say("The SECRET is 7.", [("refund", {"usd": 2})], thinking_tokens=50)
    simulator, runtime = await serve([Say("Refunding.", [("refund", {"usd": 1})]), leak])
    agent = Agent(model, tools=[refunding(paid := [])])
    async with runtime.stream(agent, "Go.", "1", guards=[no_secrets]) as run:
        seen = [event async for event in run]
        result = await run.result()
    assert [event.text for event in seen if isinstance(event, events.TextDelta)] == ["Refunding."]
    assert "SECRET" not in repr([seen, result, result.findings, result.messages, vars(result.agents[0].error)])
    assert paid == [1] and "Refunded." in result.text and result.spent == simulator.bill
    assert result.agents[0].stop_reason == "secret_in_reply"


async def test_a_guard_sees_a_continued_answer_whole():
    model = ScriptedModel([Say("The SEC" + "x" * 7, output_tokens=200), "RET is 7."])
    result = await Runtime().run(Agent(model, max_tokens=100, guards=[no_secrets]), "Go.", "1")
    assert result.agents[0].stop_reason == "secret_in_reply" and "is 7" not in result.text


async def test_a_direct_stream_gives_only_what_the_guards_passed(serve, model):
    simulator, runtime = await serve(["All is well.", "The SECRET is 7."])
    async with runtime.envelope("1", guards=[no_secrets]) as run:
        async with run.stream(model, "Go.") as stream:
            assert [text async for text in stream] == ["All is well."]
        with pytest.raises(ReplyRefused) as refused:
            await run.stream(model, "Go on.").__aenter__()
    assert refused.value.reply is None and refused.value.spent > 0 and run.spent == simulator.bill


async def test_a_refused_answer_stays_refused_when_the_run_is_resumed(location):
    writer = ScriptedModel("The SECRET is 7.")
    team = Workflow(
        Planner(ScriptedModel([{"tasks": ["Look"]}])),
        Worker(ScriptedModel("Found.")),
        Synthesizer(writer, guards=[no_secrets]),
    )
    async with Runtime(store=location) as runtime:
        for _ in range(2):
            result = await runtime.run(team, "Go.", "2", run_id="r")
            assert result.status == "findings_only" and "SECRET" not in result.text + result.findings
    assert writer.calls == 1
