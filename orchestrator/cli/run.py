"""`earmark run`"""

import asyncio
import sys
from typing import Any

import click

from earmark.agents import Agent, Attachment, Planner, Synthesizer, Worker
from earmark.agents.errors import SetupError
from earmark.agents.folder import Folder
from earmark.guards.limits import EFFORTS
from earmark.orchestrator import Envelope, Price, Runtime, Workflow
from earmark.orchestrator.cli.loading import load_work
from earmark.orchestrator.cli.options import own_prices, prices_option, store_option
from earmark.orchestrator.cli.receipt import as_json, print_result
from earmark.orchestrator.cli.terminal import explained, print_json
from earmark.orchestrator.cli.watch import watch
from earmark.orchestrator.providers.names import split_name

_WITH_FILES = " Workers can search and read a folder of the user's files, which the task is about."


@click.command(epilog="Exit codes: 0 complete, 3 partial, 1 failed, 2 bad input (nothing spent), 130 interrupted.")
@click.argument("task")
@click.option("--budget", required=True, metavar="USD", help="The most that the run may cost.")
@click.option("--model", metavar="API:NAME", help="anthropic:NAME, openai:NAME or openai-chat:NAME.")
@click.option("--files", metavar="DIR", help="A folder that workers may search and read.")
@click.option("--attach", metavar="FILE", multiple=True, help="An image or a PDF. It may be repeated.")
@click.option("--workflow", metavar="MODULE:NAME", help="Your own workflow or agent, or a function that makes one.")
@click.option("--json", "json_output", is_flag=True, help="Print the result as one line of JSON.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="How many equal shares the workers get.")
@click.option("--planner", metavar="USD", help="The planner's share.")
@click.option("--reserve", metavar="USD", help="What is kept for synthesis.")
@click.option("--rebalance", is_flag=True, help="Top up workers that make progress with what others return.")
@click.option("--deadline", type=float, metavar="SECONDS", help="Finish within this time.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The output limit of each call.")
@click.option("--effort", type=click.Choice(EFFORTS[:-1], case_sensitive=False), metavar="LEVEL", help="none to max.")
@click.option("--base-url", metavar="URL", help="The model's server, if it is not the vendor's.")
@click.option("--price", metavar="IN/OUT", help="Dollars per million tokens, like 3/15. It may be 0/0.")
@click.option("--context-window", type=click.IntRange(1), metavar="N", help="In tokens. It goes with --price.")
@click.option("--tenant", metavar="NAME", help="Who the run is for.")
@click.option("--feature", metavar="NAME", help="What the run is for.")
@click.option("--run-id", metavar="ID", help="By default a random one. Give it again to resume the run.")
@store_option
@prices_option
def command(task: str, budget: str, json_output: bool, **given: Any) -> None:
    """Plan TASK, work on it in parallel and write an answer, within a budget. A TASK of - is read from stdin."""
    with explained():
        if task == "-":
            task = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
            if "\0" in task:
                raise SetupError("The task on stdin is not UTF-8 text; save it as UTF-8.")
        envelope = Envelope(budget, **{name: given[name] for name in ("planner", "reserve", "workers", "rebalance")})
        options = {name: given[name] for name in ("tenant", "feature", "run_id")} | {
            "deadline_s": given["deadline"],
            "attachments": [Attachment.from_path(path) for path in given["attach"]],
        }
        work = _work(given)
        result, tree, exit_code = asyncio.run(watch(_runtime(given), work, task, envelope, **options))
    if json_output:
        print_json(as_json(result))
    else:
        print_result(result, tree)
    sys.exit(exit_code)


def _work(given: dict[str, Any]) -> Workflow[Any] | Agent[Any]:
    model, tools = given["model"], Folder(given["files"]).tools if given["files"] is not None else ()
    if given["workflow"]:
        work = load_work(given["workflow"], model)
    elif model:
        planner = Planner(model, instructions=Planner.instructions + _WITH_FILES * bool(tools))
        work = Workflow(planner, Worker(model), Synthesizer(model))
    else:
        raise SetupError("Name a model, like --model anthropic:claude-sonnet-5-6; or try `earmark demo` without one.")

    def adjusted(agent: Any) -> Any:
        changes = {name: given[name] for name in ("max_tokens", "effort") if given[name]}
        if "max_tokens" in changes and agent.min_tokens:
            changes["min_tokens"] = min(agent.min_tokens, changes["max_tokens"])
        if tools and not isinstance(agent, Planner | Synthesizer):
            changes["tools"] = [*agent.tools, *tools]
        return agent.replace(**changes)

    if isinstance(work, Agent):
        agent: Agent[Any] = adjusted(work)
        return agent
    team = work.team
    planner, *workers, synthesizer = map(adjusted, team.members)
    return Workflow(planner, workers, synthesizer, rounds=team.rounds, synthesis_s=team.synthesis_s)


def _runtime(given: dict[str, Any]) -> Runtime:
    url, price, window = given["base_url"], given["price"], given["context_window"]
    clients, prices = {}, own_prices(given["prices"])
    if not (url or price or window):
        return Runtime(store=given["store"], prices=prices)
    if not given["model"]:
        raise SetupError("--base-url, --price and --context-window describe a model; name it with --model.")
    prefix, name = split_name(given["model"])
    if url:  # Anthropic's SDK adds the /v1 itself
        clients[prefix] = url.strip().rstrip("/").removesuffix("/v1") if prefix == "anthropic" else url
    if window and not price:
        raise SetupError("--context-window goes with --price, as in --price 3/15 --context-window 8192.")
    if price:
        if len(rates := price.split("/")) != 2:
            raise SetupError("--price takes the input and output prices per million tokens, like --price 3/15.")
        prices[f"{prefix}:{name}"] = Price(rates[0], rates[1], context_window=window)
    return Runtime(store=given["store"], clients=clients, prices=prices)
