"""What a simulated provider bills for one $2.50 workflow, under Earmark and under each peer's budget mechanism.

    python benchmarks/overspend.py [--json]

A planner hands out 4, 16 or 64 tasks, workers that never stop take them, and a synthesizer writes the answer. The first
run installs the peers as `peers.py` does. `contestants/budget_*.py` hold each framework's code.
"""

import argparse
import asyncio
import json
import random
import re
import sys

from contestants.team import AT_ONCE, CALL_USD, CAP, INPUT_USD, OUTPUT_USD, REPLY_TOKENS, RESERVE
from environments import EARMARK, PEERS, describe, run_contestant

from earmark.orchestrator.testing import Fault, Rates, Say, Simulator

SIZES = (4, 16, 64)
MODES = ("shared", "divided", "queued", "sized")
ENTRIES = [(EARMARK, "envelope"), *((peer, mode) for peer in PEERS for mode in MODES)]
LATENCY_S = (1.0, 1.5)
MAX_CALLS = 300
NOTES = f"""\
Each cell has the bill, the workers that got to make a call, and the findings in the answer. ! is over the cap.
A peer's workers get ${CAP} less the planner's cost and a reserve of ${RESERVE}, and synthesis gets all their findings.
A hook refuses a call unless one like the last would fit.
shared: one dollar limit for all workers, which start together. Its bill varies with timing.
divided: an equal dollar limit for each.
queued: one dollar limit, and {AT_ONCE} workers at a time, as in Earmark's envelope. The reserve absorbs the overshoot.
sized: no dollar limit; workers and calls are cut to fit ${CALL_USD} a call, which has to be known beforehand."""


def never_stopping(tasks):
    chance, calls = random.Random(tasks), iter(range(MAX_CALLS))

    def script(prompt):
        if next(calls, None) is None:
            return Fault(400, message="The benchmark's own limit on calls is reached.")
        if prompt.schema or prompt.task.startswith("Plan:"):
            say = Say(json.dumps({"tasks": [f"Shaft {number}" for number in range(tasks)]}))
        elif prompt.task.startswith("Task:"):
            say = Say("Answer from " + " ".join(re.findall(r"FACT-\d+", prompt.task)))
        else:
            say = Say(tool_calls=[("dig", {"page": prompt.step})]) if prompt.tools else Say("My write-up.")
            say.delay_s = chance.uniform(*LATENCY_S)
        say.output_tokens = REPLY_TOKENS
        return say

    return script


async def measure(name, mode, tasks):
    async with Simulator(never_stopping(tasks), rates=Rates(INPUT_USD, OUTPUT_USD)) as simulator:
        told = await run_contestant(name, "budget.py", mode, url=simulator.url)
    if any(exchange.status != 200 for exchange in simulator.exchanges):
        raise RuntimeError(f"{name} ({mode}) never stopped, or had requests rejected: {simulator.rejections[:3]}")
    answer = told["answer"] or ""
    return {
        "framework": name,
        "mode": mode,
        "mechanism": told["mechanism"],
        "workers": tasks,
        "funded": len({each.prompt.task for each in simulator.exchanges if "dig dig" in each.prompt.instructions}),
        "bill": float(simulator.bill),
        "over_cap": simulator.bill > CAP,
        "answered": answer.startswith("Answer from"),
        "findings": len(set(re.findall(r"FACT-\d+", answer))),
    }


async def measure_all():
    """One list of results for each entry, in the order of `SIZES`."""
    rows = []
    for name, mode in ENTRIES:
        print(f"{name}, {mode}", file=sys.stderr)
        rows.append(await asyncio.gather(*(measure(name, mode, tasks) for tasks in SIZES)))
    return rows


def cell(result):
    outcome = f"{result['findings']:>2} findings" if result["answered"] else "no answer"
    return f"{'!' if result['over_cap'] else ' '}${result['bill']:.2f} {result['funded']:>2} funded {outcome}"


def report(rows, versions):
    print(f"Simulated: no real provider was called. The cap is ${CAP}. A worker's call has 20,000 tokens in and")
    print(f"{REPLY_TOKENS:,} out, at ${INPUT_USD} and ${OUTPUT_USD} a million, with no caching.\n{versions}\n")
    print((" " * 25 + "".join(f"{f'{size} workers':<31}" for size in SIZES)).rstrip())
    for row in rows:
        print(f"{row[0]['framework']:<15}{row[0]['mode']:<9}" + "   ".join(f"{cell(each):<28}" for each in row))
    print(f"\n{NOTES}\n")
    mechanisms = {}
    for first, *_ in rows:
        mechanisms.setdefault((first["framework"], first["mechanism"]), []).append(first["mode"])
    for (name, mechanism), modes in mechanisms.items():
        print(f"{name} ({', '.join(modes)}): {mechanism}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="end with every result as one line of JSON")
    options = parser.parse_args()
    versions = ", ".join(map(describe, [EARMARK, *PEERS]))
    rows = asyncio.run(measure_all())
    report(rows, versions)
    if options.json:
        print(json.dumps({"simulated": True, "cap": float(CAP), "results": [each for row in rows for each in row]}))


if __name__ == "__main__":
    main()
