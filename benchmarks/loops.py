"""Replay recorded agent runs through the default guards, and count which are stopped.

python benchmarks/loops.py agent-runs.jsonl.gz [--json]
"""

import argparse
import asyncio
import gzip
import json
from pathlib import Path

from earmark.guards import Action, Call, Chain, History


def turns(messages):
    """Each reply's index with its actions, then the call that would follow the last turn."""
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        results = {}
        for later in messages[index + 1 :]:
            if later["role"] != "tool":
                break
            results[later["tool_call_id"]] = later["content"] or ""
        calls = message.get("tool_calls") or ()
        yield (
            index,
            [Action(c["function"]["name"], c["function"]["arguments"], results.get(c["id"], "")) for c in calls],
        )
    yield len(messages), []


async def first_stop(messages):
    """Where the guards first refuse, why, and whether the model had been warned on the call before."""
    chain, history, warned = Chain(), History(), False
    for index, actions in turns(messages):
        # The step count stays at zero: running out of steps must not pass for catching a loop.
        if refusal := await chain.check(Call(turns=history.turns, idle_steps=history.idle_steps)):
            return index, refusal.code, warned
        warned = chain.warning(history) is not None
        history.record(actions)
    return None


async def main(path, as_json):
    totals = dict.fromkeys(("healthy", "healthy_stopped", "stuck", "stuck_caught"), 0)
    unwarned = 0
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for run in map(json.loads, lines):
            stop = await first_stop(run["messages"])
            totals[run["label"]] += 1
            unwarned += bool(stop and not stop[2])
            if run["label"] == "healthy" and stop:
                totals["healthy_stopped"] += 1
                print(f"stopped though healthy: {run['id']}, message {stop[0]}, {stop[1]}")
            elif run["label"] == "stuck" and stop and stop[0] >= (run["loop_start"] or 0):
                totals["stuck_caught"] += 1
            elif run["label"] == "stuck":
                print(f"{'stopped before its loop' if stop else 'missed'}: {run['id']}")
    print(f"stops that no warning came before: {unwarned}")
    print(json.dumps(totals) if as_json else "\n".join(f"{name}: {count}" for name, count in totals.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    asyncio.run(main(options.file, options.json))
