"""Options that several commands take."""

import os
import re
import shlex
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import click
import platformdirs

from earmark.agents._errors import SetupError
from earmark.orchestrator._budget.overrides import load_prices
from earmark.orchestrator._budget.prices import Price

F = TypeVar("F", bound=Callable[..., Any])

_SPAN = re.compile(r"(\d{1,5}(?:\.\d+)?) ?(s|sec|second|min|minute|h|hour|d|day|w|week)s?")
_DATE = re.compile(r"\d{4}-?\d\d-?\d\d")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def default_store() -> str:
    return str(platformdirs.user_data_path("earmark") / "runs.db")


def default_prices() -> Path:
    return platformdirs.user_config_path("earmark") / "prices.toml"


def store_option(command: F) -> F:
    about = "A SQLite file or a postgresql:// URL. By default EARMARK_STORE, or a file in your data folder."
    return click.option("--store", envvar="EARMARK_STORE", default=default_store, metavar="S", help=about)(command)


def gateway_store_option(command: F) -> F:
    about = "The gateway's own SQLite file or postgresql:// URL. By default EARMARK_GATEWAY_STORE."
    return click.option("--store", envvar="EARMARK_GATEWAY_STORE", required=True, metavar="S", help=about)(command)


def either_store_option(command: F) -> F:
    """For commands that serve both runtimes and gateways. Pass its value to `choose_store`."""
    about = (
        "A SQLite file or a postgresql:// URL. By default EARMARK_STORE, EARMARK_GATEWAY_STORE or a file in your "
        "data folder."
    )
    return click.option("--store", metavar="S", help=about)(command)


def choose_store(given: str | None, *, to_change: bool) -> str:
    """If there is both a runtime's store and a gateway's, a change must name one."""
    if given is not None:
        return given
    named, of_gateway = os.environ.get("EARMARK_STORE"), os.environ.get("EARMARK_GATEWAY_STORE")
    of_runtime = named or default_store()
    if not of_gateway or of_gateway == of_runtime:
        return of_runtime
    if not (named or Path(of_runtime).exists()):
        return of_gateway
    other = '"$EARMARK_STORE"' if named else shlex.quote(of_runtime)
    if to_change:
        raise SetupError(
            "There is both a gateway's store and a runtime's, so nothing was changed; "
            f'add --store "$EARMARK_GATEWAY_STORE" or --store {other}.'
        )
    click.echo("This is the runtime's store; for the gateway's, add --store \"$EARMARK_GATEWAY_STORE\".", err=True)
    return of_runtime


def prices_option(command: F) -> F:
    about = "A TOML file of your own prices. By default EARMARK_PRICES, or prices.toml in your config folder."
    return click.option("--prices", envvar="EARMARK_PRICES", metavar="FILE", help=about)(command)


def json_option(command: F) -> F:
    return click.option("--json", "json_output", is_flag=True, help="Print one line of JSON.")(command)


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator for several options, which `--help` lists in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


split_options = combined(
    click.option("--planner", metavar="USD", help="The planner's share."),
    click.option("--reserve", metavar="USD", help="What is kept for synthesis."),
    click.option("--workers", type=click.IntRange(1), metavar="N", help="How many equal shares the workers get."),
)


def own_prices(path: str | None) -> dict[str, Price]:
    return load_prices(path or default_prices()) if path or default_prices().exists() else {}


def written_price(text: str, **more: Any) -> Price:
    if len(rates := text.split("/")) != 2:
        raise SetupError("--price takes the input and output prices per million tokens, like --price 3/15.")
    return Price(rates[0], rates[1], **more)


def end_moment(text: str, option: str, *, ahead: bool = False) -> datetime:
    """As `moment`, for the end of a period: a date with no time includes that day."""
    when = moment(text, option, ahead=ahead)
    return when + timedelta(days=1) if _DATE.fullmatch(text.strip()) and when.year < 9999 else when


def moment(text: str, option: str, *, ahead: bool = False) -> datetime:
    """A span back from now or `ahead` of it, like 7d, or an ISO date. A time with no zone is UTC."""
    written = text.strip().lower()
    if span := _SPAN.fullmatch(written):
        return datetime.now(UTC) + (1 if ahead else -1) * timedelta(**{_UNITS[span[2][0]]: float(span[1])})
    try:
        when = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        problem = "could mean minutes or months" if re.fullmatch(r"\d+ ?m", written) else "is not a span or a date"
        raise SetupError(f"{option} {text[:40]!r} {problem}; write it like 90min, 12h, 7d or 2027-01-31.") from None
    return when if when.tzinfo else when.replace(tzinfo=UTC)
