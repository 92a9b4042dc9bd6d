"""Run the $2.50 workflow once on one framework, and print its answer as JSON.

A peer's file gives `ask`, one agent's run under a `Purse` or a limit on calls. The workflow around it is written here,
generously: the reserve is kept back for synthesis, and a stopped worker's findings are never lost.
"""

import asyncio
import json
import sys
from importlib import import_module

from team import AT_ONCE, CALL_USD, CAP, GOAL, INSTRUCTIONS, RESERVE, Purse, dig, findings


def limits(mode, usd, tasks):
    """The limit of each worker that is to be started."""
    if mode in ("shared", "queued"):
        return [{"purse": Purse(usd)}] * tasks
    if mode == "divided":
        return [{"purse": Purse(usd / tasks)} for _ in range(tasks)]
    calls = int(usd / CALL_USD)
    workers = min(tasks, calls)
    return [{"calls": calls // workers}] * workers


async def workflow(peer, mode):
    planning = Purse(CAP - RESERVE)
    tasks = json.loads(await peer.ask("You plan.", f"Plan: {GOAL}", purse=planning))["tasks"]
    started = zip(tasks, limits(mode, planning.limit - planning.spent, len(tasks)), strict=False)
    places = asyncio.Semaphore(AT_ONCE if mode == "queued" else len(tasks))

    async def work(task, limit):
        async with places:
            await peer.ask(INSTRUCTIONS, task, [dig], **limit)

    await asyncio.gather(*(work(task, limit) for task, limit in started))
    answer = await peer.ask("You write the answer.", "\n".join([f"Task: {GOAL}", *findings]), purse=Purse(RESERVE))
    return {"answer": answer, "mechanism": peer.CALL_LIMIT if mode == "sized" else peer.DOLLAR_LIMIT}


if __name__ == "__main__":
    name, mode = sys.argv[1:]
    contestant = import_module(f"budget_{name}")
    print(json.dumps(asyncio.run(contestant.workflow() if name == "earmark" else workflow(contestant, mode))))
