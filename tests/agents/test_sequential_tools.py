import asyncio

from earmark.agents import Agent, Approve, Context, Wait, tool
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import Say, ScriptedModel, use


async def read(name: str, context: Context) -> str:
    context.deps.append(f"+{name}")
    await asyncio.sleep(0.02)
    context.deps.append(f"-{name}")
    return name


@tool(sequential=True, timeout_s=0.5)
async def write(name: str, context: Context) -> str:
    return await read(name, context)


def calling(*calls):
    return ScriptedModel([Say(tool_calls=[(kind, {"name": name}) for kind, name in calls]), "Done."])


async def test_a_sequential_call_runs_alone_and_in_its_place():
    model = calling(("read", "a"), ("read", "b"), ("write", "c"), ("write", "d"), ("read", "e"))
    await Runtime().run(Agent(model, tools=[read, write]), "Go.", "1", deps=(log := []))
    assert log[:2] == ["+a", "+b"] and log[4:] == ["+c", "-c", "+d", "-d", "+e", "-e"]


async def test_agents_of_a_run_take_turns_and_waiting_is_not_timed():
    async with Runtime().envelope("40", deps=(log := [])) as run:
        agents = [Agent(calling(("write", str(number))), tools=[write]) for number in range(30)]
        results = await asyncio.gather(*(run.run(agent, "Go.", usd="1") for agent in agents))
    assert [each[0] for each in log] == ["+", "-"] * 30
    assert not any(result.messages[2].results[0].failed for result in results)


async def test_the_helper_of_a_sequential_tool_may_use_one_too():
    @tool(sequential=True, timeout_s=5)
    async def delegate(context: Context) -> str:
        return (await context.spawn(Agent(calling(("write", "a")), tools=[write]), "Go.")).report

    agent = Agent(ScriptedModel([use("delegate"), "Done."]), tools=[delegate])
    await Runtime().run(agent, "Go.", "2", deps=(log := []))
    assert log == ["+a", "-a"]


async def test_later_calls_do_not_overtake_one_that_waits_for_approval(location):
    @tool(sequential=True, approval=True)
    async def pay(name: str, context: Context) -> str:
        return await read(name, context)

    agent, log = Agent(calling(("write", "a"), ("pay", "b"), ("write", "c")), tools=[write, pay]), []
    async with Runtime(store=location) as runtime:
        await runtime.run(agent, "Go.", "1", run_id="r", deps=log, approver=lambda _: Wait())
        assert log == ["+a", "-a"]
        await runtime.run(agent, "Go.", "1", run_id="r", deps=log, approver=lambda _: Approve())
    assert log == ["+a", "-a", "+b", "-b", "+c", "-c"]
