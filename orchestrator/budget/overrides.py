"""Your own prices, from a TOML file with one table for each model."""

import difflib
import re
import tomllib
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from earmark.agents.errors import SetupError
from earmark.orchestrator.budget.prices import Price

_MAX_BYTES = 2**20
_FIELDS = [field.name for field in fields(Price)]
_EXAMPLE = '["openai-chat:llama"] followed by input = "0.50" and output = "1.50"'


def load_prices(path: str | Path) -> dict[str, Price]:
    """For `Runtime(prices=...)`. Amounts are dollars per million tokens."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{path} is larger than 1 MB, which no price file needs.")
    try:
        tables = tomllib.loads(data.decode("utf-8-sig"), parse_float=Decimal)
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}. Write each model like {_EXAMPLE}.") from None
    try:
        return {name.strip(): _price(name, table) for name, table in tables.items()}
    except ValueError as error:
        raise SetupError(f"In {path}: {error}") from None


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
    if isinstance(window := given.get("context_window"), str) and window.strip().isdecimal():
        given["context_window"] = int(window)
    try:
        return Price(**given)
    except ValueError as error:
        raise ValueError(f"for {name}, {str(error)[0].lower()}{str(error)[1:]}") from None
