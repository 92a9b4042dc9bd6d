"""Your own prices, from a TOML file with one table for each model."""

import difflib
import re
import tomllib
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from earmark.agents.errors import SetupError
from earmark.guards.amounts import parse_usd
from earmark.orchestrator.budget.figures import parse_tokens
from earmark.orchestrator.budget.prices import Price

_MAX_BYTES = 2**20
_LEAST_PRICE = Decimal("0.0002")
"""Other price files are per token. Read as per million, theirs would lift the cap a millionfold."""
_FIELDS = [field.name for field in fields(Price)]
_EXAMPLE = '["openai-chat:llama"] followed by input = "0.50" and output = "1.50"'


def load_prices(path: str | Path) -> dict[str, Price]:
    """For `Runtime(prices=...)`. Amounts are dollars per million tokens."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{path} is larger than 1 MB, which no price file needs.")
    try:
        text = data.decode("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
        tables = tomllib.loads(text, parse_float=Decimal)
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = f"{error}{_line_of(error, text)}"
        raise SetupError(f"{path} is not valid TOML: {problem}. Write each model like {_EXAMPLE}.") from None
    prices: dict[str, Price] = {}
    try:
        for written, table in tables.items():
            prefix, colon, model = (part.strip() for part in written.partition(":"))
            if (name := f"{prefix.lower()}:{model}" if colon else prefix) in prices:
                raise ValueError(f"{name} has two tables; keep one.")
            prices[name] = _price(name, table)
    except ValueError as error:
        raise SetupError(f"In {path}: {error}") from None
    return prices


def _line_of(error: Exception, text: str) -> str:
    place = re.search(r"\(at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
    return line and f", in {line[:60]!r}"


def _price(name: str, table: Any) -> Price:
    if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
        raise ValueError(f"{name} is not a model's table; write it, with the quotes, like {_EXAMPLE}.")
    given = {re.sub(r"[\s-]+", "_", key.strip().lower()): value for key, value in table.items()}
    if len(given) < len(table):
        raise ValueError(f"{name} names one of its prices twice.")
    if unknown := next((key for key in given if key not in _FIELDS), None):
        close = difflib.get_close_matches(unknown, _FIELDS, n=1)
        raise ValueError(f"{name} has no {unknown!r}; use {close[0] if close else ', '.join(_FIELDS)}.")
    if not {"input", "output"} <= given.keys():
        raise ValueError(f"{name} needs both an input and an output price.")
    try:
        if isinstance(window := given.get("context_window"), str):
            given["context_window"] = parse_tokens(window, "The context window")
        price = Price(**given)
    except ValueError as error:
        raise ValueError(f"for {name}, {str(error)[0].lower()}{str(error)[1:]}") from None
    for key in given.keys() - {"context_window"}:
        if 0 < (amount := parse_usd(given[key])) < _LEAST_PRICE:
            raise ValueError(f"{name} has {key} = {amount:f}, which looks like a price per token; give it per million.")
    return price
