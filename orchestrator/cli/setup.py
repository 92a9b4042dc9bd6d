"""The options that say what is run and on which model, and the workflow and runtime that they make."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.agents.errors import SetupError
from earmark.agents.folder import Folder
from earmark.guards.limits import EFFORTS
from earmark.orchestrator import Runtime, Store, Workflow
from earmark.orchestrator.cli.loading import load_object, load_work
from earmark.orchestrator.cli.options import own_prices, prices_option, store_option, written_price
from earmark.orchestrator.providers.names import split_name

F = TypeVar("F", bound=Callable[..., Any])

_WITH_FILES = " Workers can search and read a folder of the user's files, which the task is about."
_OPTIONS = (
    click.option("--model", metavar="API:NAME", help="anthropic:NAME, openai:NAME or openai-chat:NAME."),
    click.option("--files", metavar="DIR", help="A folder that workers may search and read."),
    click.option("--workflow", metavar="MODULE:NAME", help="Your own workflow or agent, or a function that makes one."),
    click.option("--guard", "guards", metavar="MODULE:NAME", multiple=True, help="A guard of your own."),
    click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The output limit of each call."),
    click.option(
        "--effort", type=click.Choice(EFFORTS[:-1], case_sensitive=False), metavar="LEVEL", help="none to max."
    ),
    click.option("--base-url", metavar="URL", help="The model's server, if it is not the vendor's."),
    click.option("--price", metavar="IN/OUT", help="Dollars per million tokens, like 3/15. It may be 0/0."),
    click.option("--context-window", type=click.IntRange(1), metavar="N", help="In tokens. It goes with --price."),
    prices_option,
    store_option,
)


def setup_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def make_work(given: dict[str, Any]) -> Workflow[Any] | Agent[Any]:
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


def make_runtime(given: dict[str, Any], store: Store, **options: Any) -> Runtime:
    url, price, window = given["base_url"], given["price"], given["context_window"]
    clients, prices = {}, own_prices(given["prices"])
    options["guards"] = [load_object(name, "--guard") for name in given["guards"]]
    if not (url or price or window):
        return Runtime(store=store, prices=prices, **options)
    if not given["model"]:
        raise SetupError("--base-url, --price and --context-window describe a model; name it with --model.")
    prefix, name = split_name(given["model"])
    if url:  # Anthropic's SDK adds the /v1 itself
        clients[prefix] = url.strip().rstrip("/").removesuffix("/v1") if prefix == "anthropic" else url
    if window and not price:
        raise SetupError("--context-window goes with --price, as in --price 3/15 --context-window 8192.")
    if price:
        prices[f"{prefix}:{name}"] = written_price(price, context_window=window)
    return Runtime(store=store, clients=clients, prices=prices, **options)
