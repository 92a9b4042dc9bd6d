"""What long healthy runs of real agents cost when Earmark replays them, on the simulator with cache billing.

    python benchmarks/replay.py agent-runs.jsonl.gz [--baseline PYTHON] [--model MODEL] [--json]

The simulated model says what the recorded one said, and the tools return what they returned. A user's turn becomes the
result of a tool, so that a conversation is one run. Asked for notes or a write-up, the model writes a twentieth of what
it was shown, and loses nothing by it. The tight budget is what the recording costs with every earlier turn cached.
"""

import argparse
import asyncio
import gzip
import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from environments import CONTESTANTS, INHERITED, OFFLINE
from list_prices import RATES, context_window
from reading.reader import is_asked_for_notes

from earmark.orchestrator.testing import Say, Simulator

LONG_RUN_REPLIES = 10
AMPLE_USD, LEAST_USD = Decimal(50), Decimal("0.05")
NOTES_TOKENS = (200, 2_000)
DAY_S = 86_400


def as_run(recording):
    """The instructions, the task, and each reply with its calls. A call is a tool's name, arguments and result."""
    messages, turns = recording["messages"], []
    for message in messages:
        text = message["content"] or ""
        if message["role"] == "assistant":
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [[each["name"].replace(" ", "_"), each["arguments"], ""] for each in functions]
            turns.append({"text": text, "calls": calls})
            unanswered = iter(calls)
        elif message["role"] == "tool":
            next(unanswered)[2] = text
        elif turns:
            turns[-1]["calls"].append(["wait_for_user", json.dumps({"turn": len(turns)}), text])
    return {
        "id": recording["id"],
        "instructions": "\n".join(each["content"] for each in messages if each["role"] == "system"),
        "task": next(each["content"] for each in messages if each["role"] == "user"),
        "turns": [turn for turn in turns if turn["calls"]],
    }


def long_healthy_runs(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        runs = [as_run(recording) for recording in map(json.loads, lines) if recording["label"] == "healthy"]
    return [run for run in runs if len(run["turns"]) >= LONG_RUN_REPLIES]


def reply_tokens(turn):
    return (len(turn["text"]) + sum(len(name + arguments) for name, arguments, _ in turn["calls"])) // 4


def tight_budget(run, rates):
    cached, new, microdollars = 0, len(run["instructions"] + run["task"]) // 4, 0
    for turn in [*run["turns"], {"text": "", "calls": []}]:
        microdollars += cached * rates.cache_read + new * rates.cache_write + reply_tokens(turn) * rates.output
        cached, new = cached + new, reply_tokens(turn) + sum(len(result) for *_, result in turn["calls"]) // 4
    return max(LEAST_USD, round(microdollars / 10**6, 3))


class RecordedModel:
    """Plays one run at a time. Its clock moves a day between runs, so that none reads another's cache."""

    def __init__(self):
        self.turns, self.played, self.now = [], 0, 0

    def begin(self, run):
        self.turns, self.played, self.now = run["turns"], 0, self.now + DAY_S

    def __call__(self, prompt):
        if not prompt.tools or is_asked_for_notes(prompt):
            least, most = NOTES_TOKENS
            return "Hm. " * min(most, max(least, len(prompt.text) // 4 // 20))
        if self.played == len(self.turns):
            return "The task is done."
        turn = self.turns[self.played]
        self.played += reply_tokens(turn) < prompt.max_tokens  # a turn that is cut off is played again
        return Say(turn["text"].strip(), [(name, arguments) for name, arguments, _ in turn["calls"]])


async def replay(python, model, runs):
    """Each run's outcome under each budget, with the Earmark that this interpreter has."""
    name, script = model.partition(":")[2], RecordedModel()
    outcomes = {"ample": [], "tight": []}
    options = {"rates": RATES, "caching": True, "context_window": context_window(name), "clock": lambda: script.now}
    async with Simulator(script, **options) as simulator:
        environment = {key: os.environ[key] for key in INHERITED if key in os.environ} | OFFLINE
        environment |= {"ANTHROPIC_BASE_URL": simulator.url, "OPENAI_BASE_URL": f"{simulator.url}/v1"}
        agent = await asyncio.create_subprocess_exec(
            python, CONTESTANTS / "replay_earmark.py", env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for run in runs:
            for kind, budget in (("ample", AMPLE_USD), ("tight", tight_budget(run, RATES[name]))):
                script.begin(run)
                before = simulator.bill
                agent.stdin.write(json.dumps(run | {"model": model, "budget": str(budget)}).encode() + b"\n")
                if not (told := await agent.stdout.readline()):
                    raise RuntimeError(f"{python} failed on {run['id']}.")
                bill = simulator.bill - before
                money = {"budget": float(budget), "bill": float(bill), "over_budget": bill > budget}
                outcomes[kind].append({"id": run["id"], "steps": script.played, **money, **json.loads(told)})
        agent.stdin.close()
        await agent.wait()
    if simulator.rejections:
        raise RuntimeError(f"The simulator rejected a request: {simulator.rejections[0]}")
    return outcomes


def totals(outcomes):
    summed = {
        key: sum(each[key] for each in outcomes) for key in ("budget", "bill", "steps", "over_budget", "answered")
    }
    return summed | {"complete": sum(each["status"] == "complete" for each in outcomes), "runs": outcomes}


def report(kind, versions):
    print(f"\n{kind.capitalize()} budgets, ${versions['current']['budget']:.2f} in all")
    for version, each in versions.items():
        counts = ", ".join(f"{each[key]} {key.replace('_', ' ')}" for key in ("complete", "answered", "over_budget"))
        print(f"  {version:<9}${each['bill']:.4f} for {each['steps']} steps; {counts}")
    if "baseline" not in versions:
        return {}
    current, baseline = versions["current"], versions["baseline"]
    ratios = {f"{key}_ratio": current[key] / baseline[key] if baseline[key] else None for key in ("bill", "steps")}
    print(
        "  " + ", ".join(f"{key.replace('_', ' ')} {ratio:.3f}" for key, ratio in ratios.items() if ratio is not None)
    )
    pairs = sorted(zip(current["runs"], baseline["runs"], strict=True), key=lambda two: two[1]["bill"] - two[0]["bill"])
    for ours, theirs in pairs[:3]:
        if ours["bill"] > theirs["bill"]:
            both = " against ".join(f"${each['bill']:.4f} for {each['steps']} steps" for each in (ours, theirs))
            print(f"  dearer: {ours['id']}, {both}; {', '.join(ours['adaptations']) or 'no adaptation'}")
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter with another version of Earmark")
    parser.add_argument("--model", default="anthropic:claude-sonnet-5-6")
    parser.add_argument("--json", action="store_true", help="end with every result as one line of JSON")
    options = parser.parse_args()
    if options.model.partition(":")[2] not in RATES:
        parser.error(f"--model takes PROVIDER:NAME, where the name is one of {', '.join(RATES)}")
    if not (runs := long_healthy_runs(options.file)):
        parser.error(f"{options.file} has no healthy run of {LONG_RUN_REPLIES} steps or more")
    steps = sum(len(run["turns"]) for run in runs)
    print(f"Simulated bills on {options.model}, for {len(runs)} recorded runs with {steps} steps in all.")
    pythons = {"current": sys.executable} | ({"baseline": options.baseline} if options.baseline else {})
    outcomes = {version: asyncio.run(replay(python, options.model, runs)) for version, python in pythons.items()}
    figures = {"simulated": True, "model": options.model, "steps": steps}
    for kind in ("ample", "tight"):
        versions = {version: totals(each[kind]) for version, each in outcomes.items()}
        figures[kind] = versions | report(kind, versions)
    if options.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
