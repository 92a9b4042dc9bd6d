"""`earmark demo`"""

import asyncio
import sys

import click

from earmark.guards.amounts import dollars
from earmark.orchestrator import Runtime
from earmark.orchestrator.cli import story
from earmark.orchestrator.cli.receipt import INTERRUPTED, as_json, print_result
from earmark.orchestrator.cli.terminal import console, print_json
from earmark.orchestrator.cli.watch import watch
from earmark.orchestrator.testing import Simulator

BANNER = "SIMULATED: the real SDK talks to a scripted provider on this machine. No key is used and no money is spent."


@click.command()
@click.option("--json", "json_output", is_flag=True, help="Print the result as one line of JSON.")
def command(json_output: bool) -> None:
    """Run four simulated workers: one finishes, one loops, one meets timeouts and one runs out of money."""
    sys.exit(asyncio.run(_demo(json_output)))


async def _demo(json_output: bool) -> int:
    if not json_output:
        console().print(BANNER, style="bold yellow")
        console().print(f"Task: {story.TASK}\n")
    pace_s = 0.4 if sys.stderr.isatty() else 0  # slow enough to follow, if anyone is looking
    async with Simulator(story.Script(pace_s), caching=False) as simulator:
        runtime = Runtime(clients=simulator.clients)
        result, tree, exit_code = await watch(runtime, story.workflow(), story.TASK, story.ENVELOPE)
    if json_output:
        print_json({"simulated": True, "simulator_bill": simulator.bill, **as_json(result)})
    else:
        bill = f"{dollars(simulator.bill)} by the simulated provider's own arithmetic"
        print_result(result, tree, [("Billed", bill)])
    # A partial answer is what the demo sets out to show.
    return 0 if result.status == "partial" and exit_code != INTERRUPTED else exit_code
