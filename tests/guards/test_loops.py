"""The loop and progress guards at their defaults, judged through a real agent."""

import itertools
import json
import random
import string
import uuid

import pytest

from earmark.agents import Agent, Context, Tool, tool
from earmark.guards import Progress
from earmark.orchestrator import Envelope, Runtime
from earmark.orchestrator.testing import Fault, ScriptedModel, use

WARNING = "Do something different"


async def play(moves, *tools, max_steps=300):
    """The agent's result, and each prompt that its model was sent."""
    moves, prompts = iter(moves), []

    def script(prompt):
        prompts.append(prompt)
        return next(moves, "Done.")

    agent = Agent(ScriptedModel(script), tools=tools, max_steps=max_steps)
    result = await Runtime().run(agent, "Work.", Envelope.uncapped())
    return result.agents[0], prompts


def unwarned(agent):
    return agent.completed and not agent.adaptations


async def look() -> str:
    return "The same as ever."


async def test_a_polling_tool_may_say_running_until_it_is_done():
    states = iter(["running"] * 6 + ["done"])

    @tool(polling=True)
    async def status() -> str:
        return next(states)

    agent, _ = await play([use("status")] * 7, status)
    assert unwarned(agent)
    assert agent.steps == 8


async def test_endless_polling_meets_the_step_limit():
    @tool(polling=True)
    async def status() -> str:
        return "running"

    agent, _ = await play(itertools.repeat(use("status")), status, max_steps=30)
    assert (agent.stop_reason, agent.steps) == ("max_steps_exceeded", 30)


async def test_a_polling_tool_that_keeps_failing_is_a_loop():
    @tool(polling=True)
    async def status() -> str:
        raise LookupError("no such job")

    agent, _ = await play(itertools.repeat(use("status")), status)
    assert agent.stop_reason == "prompt_loop"


async def test_the_same_call_with_new_output_each_time_is_allowed():
    tickets = itertools.count(100)

    async def pop() -> str:
        return f"ticket {next(tickets)}"

    agent, _ = await play([use("pop")] * 10, pop)
    assert unwarned(agent)


async def test_editing_thirty_files_that_each_answer_ok_is_allowed():
    async def edit(path: str, text: str) -> str:
        return "ok"

    agent, _ = await play((use("edit", path=f"src/m{n}.py", text="add the licence header") for n in range(30)), edit)
    assert unwarned(agent)
    assert agent.steps == 31


async def test_reading_fifty_pages_with_an_advancing_cursor_is_allowed():
    async def page(cursor: int) -> dict:
        return {"rows": [f"row {cursor + n}" for n in range(5)], "next": cursor + 5}

    agent, _ = await play((use("page", cursor=5 * n) for n in range(50)), page)
    assert unwarned(agent)
    assert agent.steps == 51


async def test_the_same_failing_test_between_different_edits_is_allowed():
    async def edit(path: str, line: int) -> str:
        return "edited"

    async def check() -> str:
        return "1 failed in 0.52s"

    moves = [move for n in range(20) for move in (use("edit", path="a.py", line=n), use("check"))]
    agent, _ = await play(moves, edit, check)
    assert unwarned(agent)


async def test_reported_progress_excuses_a_repeated_result():
    async def migrate(context: Context) -> str:
        context.report(Progress.FILES_CHANGED)
        return "one more batch"

    agent, _ = await play([use("migrate")] * 20, migrate)
    assert unwarned(agent)


async def test_a_cycle_of_read_failing_edit_and_failing_test_is_stopped():
    async def read(path: str) -> str:
        return "def add(a, b):\n    return a - b"

    async def edit(path: str, old: str) -> str:
        raise ValueError("old text not found")

    async def check() -> str:
        return "FAILED test_add"

    cycle = [use("read", path="a.py"), use("edit", path="a.py", old="a * b"), use("check")]
    agent, _ = await play(itertools.cycle(cycle), read, edit, check)
    assert (agent.stop_reason, agent.steps) == ("prompt_loop", 9)


async def test_a_question_reworded_again_and_again_with_the_same_answer_is_stopped():
    async def search(query: str) -> str:
        return "No results found."

    openings = ["what is the", "tell me the", "find the", "look up the", "I need the", "give me the", "show the"]
    endings = ["for annual plans", "on yearly plans", "of an annual plan"]
    moves = (use("search", query=f"{start} refund policy {end}") for end in endings for start in openings)
    agent, _ = await play(moves, search)
    assert (agent.stop_reason, agent.steps) == ("prompt_loop", 6)


@pytest.mark.parametrize(
    "stamp", ["2027-01-01T10:00:{:02}Z", "[10:00:{:02}.123]", "request id: a81f{:02}", "after 1.{:02}s"]
)
async def test_errors_that_differ_only_in_a_time_or_an_id_are_stopped(stamp):
    ticks = itertools.count()

    async def fetch() -> str:
        raise ConnectionError(f"{stamp.format(next(ticks))} upstream is down")

    agent, _ = await play([use("fetch")] * 40, fetch)
    assert (agent.stop_reason, agent.steps) == ("prompt_loop", 4)


async def test_a_second_pass_over_a_file_in_shifted_windows_is_no_progress():
    lines = [f"value_{n} = compute({n})" for n in range(4000)]

    async def read(start: int) -> str:
        return "\n".join([f"Lines {start} to {start + 40}:", *lines[start : start + 40]])

    starts = [*range(0, 4000, 40), *range(20, 4000, 40)]
    agent, _ = await play((use("read", start=start) for start in starts), read)
    assert (agent.stop_reason, agent.steps) == ("no_progress", 100 + 12)


async def test_one_warning_comes_just_before_the_stop():
    agent, prompts = await play(itertools.repeat(use("look")), look)
    assert agent.stop_reason == "prompt_loop"
    assert [prompt.text.count(WARNING) for prompt in prompts] == [0, 0, 0, 1, 1]
    assert [adaptation.kind for adaptation in agent.adaptations] == ["warned_of_loop", "wrote_up"]
    assert "The same as ever." in agent.text


async def test_one_warning_comes_just_before_a_stop_for_no_progress():
    async def fetch(number: int) -> str:
        raise LookupError("not found")

    agent, prompts = await play((use("fetch", number=n) for n in range(50)), fetch)
    assert agent.stop_reason == "no_progress"
    assert [prompt.text.count(WARNING) for prompt in prompts] == [0] * 12 + [1, 1]


async def test_a_model_that_heeds_the_warning_finishes():
    agent, prompts = await play([use("look")] * 3, look)
    assert WARNING in prompts[-1].text
    assert (agent.stop_reason, agent.output) == ("completed", "Done.")


async def test_the_warning_is_not_repeated_while_the_model_polls():
    @tool(polling=True)
    async def status() -> str:
        return "running"

    agent, prompts = await play([use("look")] * 3 + [use("status")] * 5, look, status)
    assert agent.completed
    assert prompts[-1].text.count(WARNING) == 1


async def test_retries_are_not_repeats():
    outage = Fault(503, retry_after_s=0)
    agent, _ = await play([use("look"), outage, outage, outage, use("look"), outage, outage], look)
    assert unwarned(agent)


def new_uuid(n):
    return str(uuid.UUID(int=random.Random(n).getrandbits(128), version=4))


def random_text(n, alphabet, length):
    return "".join(random.Random(n).choices(alphabet, k=length))


def shuffled_json(n, **fields):
    return json.dumps(dict(random.Random(n).sample(sorted(fields.items()), len(fields))))


async def stop_when_repeating(answer):
    ticks = itertools.count(1)
    agent, _ = await play(itertools.repeat(use("act")), any_tool(lambda _: answer(next(ticks))))
    return agent.stop_reason, agent.steps


DISGUISES = {
    "uuid": new_uuid,
    "upper-case uuid": lambda n: f"job_{new_uuid(n).upper()}",
    "short hex": lambda n: new_uuid(n)[:8],
    "long hex": lambda n: new_uuid(n).replace("-", ""),
    "token": lambda n: random_text(n, string.ascii_letters + string.digits + "-_", 22),
    "attempt": lambda n: f"attempt {n} of 99",
    "retries": lambda n: f"after {n} retries",
    "epoch": lambda n: 1798879000.25 + 7 * n,
    "epoch in ms": lambda n: 1798879000000 + n,
    "delay": lambda n: f"after {300 + n}ms",
    "address": lambda n: f"<Connection object at {0x7F3A2C000000 + 48 * n:#x}>",
    "temp path": lambda n: f"/tmp/tmp{random_text(n, string.ascii_lowercase + '_', 8)}/run.py",
    "port": lambda n: f"127.0.0.1:{9000 + n}",
    "socket": lambda n: ("10.0.0.1", 50000 + n),
    "pid": lambda n: f"pid={400 + n}",
    "key order": lambda n: shuffled_json(n, a=1, b=2, c=3, d=4, e=5),
}


@pytest.mark.parametrize("how", ["raised", "returned", "returned at length"])
@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
async def test_a_failure_that_repeats_in_disguise_is_a_loop(disguise, how):
    ticks = itertools.count(1)

    async def fetch() -> str:
        if how == "raised":
            raise RuntimeError(f"upstream is down ({disguise(next(ticks))})")
        return f"Error: upstream is down ({disguise(next(ticks))})" + "\n  in a frame" * 50 * (how != "returned")

    agent, _ = await play(itertools.repeat(use("fetch")), fetch)
    assert (agent.stop_reason, agent.steps) == ("prompt_loop", 4)


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: shuffled_json(n, a=1, b=2, c=3, d=4, e=10**22),
        lambda n: f"Refunds take five working days to arrive. [{new_uuid(n)}]",
        lambda n: f"3 rows, took {n} ms, attempt {n}",
        lambda n: json.dumps({"state": "pending", "poll": new_uuid(n)}),
    ],
)
async def test_a_success_that_repeats_in_disguise_is_a_loop(answer):
    assert await stop_when_repeating(answer) == ("prompt_loop", 4)


@pytest.mark.parametrize("answer", [lambda n: f"Created {new_uuid(n)}", lambda n: f"Error: strike {n}"])
async def test_one_call_that_yields_only_a_new_id_or_a_renumbered_failure_is_no_progress(answer):
    assert await stop_when_repeating(answer) == ("no_progress", 13)


def any_tool(answer):
    async def run(arguments, context):
        return answer(arguments)

    return Tool(name="act", description="", parameters={"type": "object"}, run=run)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda n: {"order": 1, "nonce": n},
        lambda n: {"order": 1, "requestId": new_uuid(n)},
        lambda n: {"order": 1, "headers": {"Idempotency-Key": new_uuid(n)}},
        lambda n: {"order": 1, "attempt": n, "timestamp": 1798879000 + n},
        lambda n: {"url": f"https://shop.example/orders?page=1&_={n}"},
        lambda n: json.loads(shuffled_json(n, a=1, b=2, c=10**22)),
    ],
)
async def test_a_failing_call_with_a_nonce_in_its_arguments_is_a_loop(arguments):
    agent, _ = await play((use("act", **arguments(n)) for n in range(99)), any_tool(lambda _: "Error: it is down"))
    assert (agent.stop_reason, agent.steps) == ("prompt_loop", 4)


async def test_a_cycle_whose_failure_has_a_new_id_each_time_is_a_loop():
    ticks = itertools.count()
    act = any_tool(lambda _: {"ok": False, "incident": new_uuid(next(ticks))})
    agent, _ = await play(itertools.cycle([use("look"), use("act")]), look, act)
    assert (agent.stop_reason, agent.steps) == ("prompt_loop", 6)


HEALTHY = {
    "new records": (lambda n: {"name": f"user {n}"}, lambda n: {"id": new_uuid(n), "error": None, "state": "pending"}),
    "new error reports": (lambda n: {"line": n}, lambda n: f"Created error report {new_uuid(n)}"),
    "pages of ids": (lambda n: {"cursor": new_uuid(n)}, lambda n: {"ids": [new_uuid(-n - 99)], "next": new_uuid(n)}),
    "a stream of ids": (lambda n: {}, lambda n: [new_uuid(9 * n + row) for row in range(9)]),
    "a queue": (lambda n: {}, lambda n: {"id": new_uuid(n), "body": f"order {n}"}),
    "a job that advances": (lambda n: {}, lambda n: f"still running, {n}% ({new_uuid(n)})"),
    "batches with some failures": (lambda n: {}, lambda n: f"{100 * n} rows copied, 2 failed"),
    "a growing count": (lambda n: {}, lambda n: f"{1_000_000 + n} rows copied"),
    "checking which ids exist": (lambda n: {"id": new_uuid(n)}, lambda n: f"{new_uuid(n)} not found"),
    "long integer ids": (lambda n: {"id": 10**21 + n}, lambda n: "deleted"),
    "requests by id": (lambda n: {"request_id": n}, lambda n: "ok"),
    "marks by time": (lambda n: {"video": 1, "timestamp": n}, lambda n: "ok"),
}


@pytest.mark.parametrize(("arguments", "answer"), HEALTHY.values(), ids=HEALTHY)
async def test_healthy_work_that_is_full_of_ids_is_allowed(arguments, answer):
    ticks = itertools.count()
    agent, _ = await play((use("act", **arguments(n)) for n in range(40)), any_tool(lambda _: answer(next(ticks))))
    assert unwarned(agent)
    assert agent.steps == 41


async def test_taking_an_id_from_a_queue_and_working_on_it_is_allowed():
    ticks = itertools.count()
    act = any_tool(lambda arguments: "done" if arguments else new_uuid(next(ticks)))
    agent, _ = await play([move for n in range(30) for move in (use("act"), use("act", job=new_uuid(n)))], act)
    assert unwarned(agent)
