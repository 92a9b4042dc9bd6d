import asyncio
from decimal import Decimal

from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Envelope, Price, Runtime, Workflow
from earmark.orchestrator.policy import SkipOptional
from earmark.orchestrator.testing import Fault, Say, ScriptedModel, use

FREE, FLAT = Price(0, 0), Price(0, 100)
"""At `FLAT`, a thousand tokens of output hold and cost a dime."""


def task_of(prompt):
    return prompt.task.rpartition("Your task: ")[2]


def did(prompt):
    return f"did {task_of(prompt)}"


def costly(prompt):
    return Say(did(prompt), output_tokens=1000)


async def dig(page: int) -> str:
    return f"FACT-{page}"


def worker(script=did, **options):
    return Worker(ScriptedModel(script, price=FLAT), max_tokens=1000, **options)


async def run(plans, workers, usd="1", at_once=4, *, rounds=1, **options):
    """Only the workers cost money, and the output is what the synthesizer was told."""
    planner = Planner(ScriptedModel(plans if callable(plans) else [{"tasks": each} for each in plans], price=FREE))
    workflow = Workflow(planner, workers, Synthesizer(ScriptedModel(lambda p: p.task, price=FREE)), rounds=rounds)
    envelope = Envelope(usd, planner=0, reserve=0, workers=at_once) if usd else Envelope.uncapped(workers=at_once)
    result = await asyncio.wait_for(Runtime().run(workflow, "The goal.", envelope, **options), 10)
    return result, [agent for agent in result.agents if agent.role == "worker"]


async def test_each_task_goes_to_the_role_that_it_names():
    prompts = []

    def plan(prompt):
        prompts.append(prompt)
        return {"tasks": [{"task": "a", "role": "coder"}, {"task": "b", "role": "reader"}, "c"]}

    _, workers = await run(plan, [worker(name="reader", description="Reads."), worker(name="coder")])

    assert [agent.name for agent in workers] == ["coder", "reader", "reader"]
    assert "- reader: Reads." in prompts[0].task
    assert prompts[0].schema["$defs"]["Task"]["properties"]["role"]["enum"] == ["reader", "coder"]


async def test_a_task_waits_for_its_inputs_and_is_shown_only_those():
    prompts = {}

    def work(prompt):
        prompts[task_of(prompt)] = prompt.task
        return did(prompt)

    result, _ = await run([[{"task": "last", "after": [2, 3]}, "a", {"task": "b", "after": [2]}, "c"]], worker(work))

    shown = {task: [other for other in "abc" if f"did {other}" in text] for task, text in prompts.items()}
    assert shown == {"a": [], "b": ["a"], "c": [], "last": ["a", "b"]}
    assert result.status == "complete"


async def test_a_chain_longer_than_the_crew_does_not_deadlock():
    chain = [{"task": f"t{n}", "after": [n + 1] if n < 6 else []} for n in range(1, 7)]
    result, workers = await run([chain], worker(), at_once=2)
    assert (result.status, [agent.output for agent in workers]) == ("complete", [f"did t{n}" for n in range(6, 0, -1)])


async def test_a_failure_ends_one_worker_and_those_after_it_are_told():
    def work(prompt):
        return Fault(400) if task_of(prompt) == "a" else prompt.task

    result, workers = await run([["a", "b", {"task": "c", "after": [1]}]], worker(work))
    assert [agent.stop_reason for agent in workers] == ["provider_rejected", "completed", "completed"]
    assert "[Incomplete: stopped by provider_rejected.]" in workers[2].output
    assert result.status == "partial"


async def test_a_brief_that_raises_ends_only_its_own_worker():
    class Fussy(Worker):
        def brief(self, goal, task, inputs):
            if task == "b":
                raise KeyError(task)
            return task

    _, workers = await run([["a", "b"]], Fussy(ScriptedModel(did)))
    assert [agent.stop_reason for agent in workers] == ["completed", "agent_error"]


async def test_weights_divide_the_money():
    _, workers = await run([[{"task": "a", "weight": 3}, "b"]], worker(), at_once=2)
    assert [agent.share for agent in workers] == [Decimal("0.75"), Decimal("0.25")]


async def test_a_light_task_is_not_starved_by_a_heavy_one():
    result, workers = await run([[{"task": "a", "weight": 1000}, "b"]], worker(costly), at_once=2)
    assert ([agent.output for agent in workers], result.status) == (["did a", "did b"], "complete")


async def test_returned_money_funds_queued_tasks_and_the_rest_are_listed():
    result, workers = await run([list("abcdefgh")], worker(costly), "0.55", at_once=2)
    assert [agent.output for agent in workers] == [f"did {task}" for task in "abcde"]
    assert result.unfunded == [(task, "unfunded", False) for task in "fgh"]
    assert (result.status, result.spent) == ("partial", Decimal("0.50"))
    assert "- h (not started: unfunded)" in result.output


async def test_optional_tasks_are_funded_last_and_are_not_missed():
    result, workers = await run([[{"task": "extra", "optional": True}, "a", "b"]], worker(costly), "0.20", at_once=2)
    assert [agent.output for agent in workers] == ["did a", "did b"]
    assert (result.status, result.unfunded) == ("complete", [("extra", "unfunded", True)])


async def test_a_task_whose_input_was_never_funded_is_not_started():
    result, _ = await run([["a", "b", {"task": "c", "after": [2]}]], worker(costly), "0.10", at_once=1)
    assert [(task, reason) for task, reason, _ in result.unfunded] == [("b", "unfunded"), ("c", "input_missing")]


async def test_a_policy_can_give_an_optional_tasks_money_to_a_required_one():
    async def stall() -> None:
        await asyncio.Event().wait()

    def work(prompt):
        if task_of(prompt) != "needed":
            return use("stall")
        calls = [("dig", {"page": prompt.step})] if prompt.step < 4 and prompt.tools else []
        return Say("Found it all.", calls, output_tokens=1000)

    plan = ["needed", *({"task": task, "optional": True} for task in ("running", "queued"))]

    result, workers = await run([plan], worker(work, tools=[dig, stall]), "0.64", 2, policy=lambda _: SkipOptional())

    assert [agent.stop_reason for agent in workers] == ["completed", "skipped_optional"]
    assert (result.status, result.unfunded) == ("complete", [("queued", "skipped_optional", True)])
    assert workers[0].spent == Decimal("0.50")


async def test_a_review_sees_the_findings_and_plans_until_nothing_is_missing():
    reviews = []

    def plan(prompt):
        reviews.append(prompt.task)
        return {"tasks": [["a"], ["b"], []][len(reviews) - 1]}

    result, workers = await run(plan, worker(), rounds=9)

    assert [("did a" in text, "did b" in text) for text in reviews] == [(False, False), (True, False), (True, True)]
    assert ([agent.path for agent in workers], result.status) == (["worker-1", "worker-2"], "complete")


async def test_reviews_end_with_the_rounds_or_the_money():
    _, counted = await run(lambda prompt: {"tasks": ["more"]}, worker(costly), rounds=3)
    result, funded = await run(lambda prompt: {"tasks": ["more"]}, worker(costly), "0.45", rounds=99)
    assert (len(counted), len(funded), result.spent) == (3, 4, Decimal("0.40"))


async def test_a_review_that_fails_loses_nothing():
    result, _ = await run([["a"]], worker(), rounds=2)
    assert "did a" in result.output
    assert result.notes[0].startswith("The review failed")


async def test_a_workflow_with_no_cap_runs_every_task():
    result, workers = await run([list("abcdef")], worker(costly), None, at_once=2, rounds=2)
    assert (result.budget, result.spent, {agent.share for agent in workers}) == (None, Decimal("0.60"), {None})


async def test_a_task_does_not_start_with_less_time_than_two_steps_have_taken(serve, model, library, skip_ahead):
    job = library([1] * 4, before_page=lambda: skip_ahead(100))
    _, runtime = await serve(job)
    result = await runtime.run(job.team(model), "Report", Envelope("5", workers=1), deadline_s=360)
    assert [agent.stop_reason for agent in result.agents if agent.role == "worker"] == ["completed"] * 2
    assert [task.reason for task in result.unfunded] == ["deadline_exceeded"] * 2
