"""What a vendor says was used and what it cost, in one form for both vendors and all their formats."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from earmark.agents._errors import SetupError
from earmark.orchestrator._budget.money import Pico

Vendor: TypeAlias = Literal["anthropic", "openai"]
PROVIDERS: dict[Vendor, tuple[str, ...]] = {"anthropic": ("anthropic",), "openai": ("openai", "openai-chat")}
"""The providers in the ledger whose calls each vendor bills."""
TOKEN_KINDS = ("input", "output", "cache_read", "cache_write", "long_cache_write")
"""As in `Rates`. `input` is what was neither read from the cache nor written to it."""
WEB_SEARCH = "web search"
"""Vendors bill searches apart from the model that made them, so they are compared as a model of their own."""

_SNAPSHOT = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d|latest)$")


class Item(NamedTuple):
    """One row of a usage report, or with a `cost` of a cost report."""

    model: str
    """As the vendor wrote it. For a charge that is not for a model, its description."""
    tokens: dict[str, int]
    cost: Pico | None = None
    kind: str | None = None
    """The kind of token that `cost` is for."""
    is_model: bool = True
    band: tuple[str, ...] = ()
    """The service tier, context size and the like. Rows of one model and band have the same rates."""
    owners: frozenset[str] = frozenset()
    """The ids and names of its API key, and of its project or workspace."""


@dataclass(frozen=True, slots=True)
class Bucket:
    """The rows of one report for a day, or a part of one."""

    vendor: Vendor
    start: float
    items: list[Item]
    source: str
    as_of: float
    """The latest moment at which the vendor can have made the report."""
    rounding: Pico = 0
    """How far each cost may be from the exact one."""


@dataclass(slots=True)
class Bill:
    """A vendor's reports, from `read_bill` or `fetch_bill`."""

    usage: list[Bucket] = field(default_factory=list)
    costs: list[Bucket] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable["Bill"]) -> "Bill":
        """Raises `SetupError` if two of them report the same thing, which would double it."""
        whole, first_in = cls(), dict[tuple[object, ...], int]()
        for number, part in enumerate(parts):
            for bucket in (*part.usage, *part.costs):
                for item in bucket.items:
                    row = (bucket.vendor, bucket.start, item.cost is None, model_key(item.model))
                    if first_in.setdefault(row, number) != number:
                        raise SetupError(
                            f"{bucket.source} reports {item.model} for a time that another file does too; "
                            "give each day's usage once, and its costs once."
                        )
            whole.usage += part.usage
            whole.costs += part.costs
        return whole


def model_key(name: str) -> str:
    """The same for an alias, its snapshots and a console's name: `Claude Haiku 3.5` and `claude-3-5-haiku-20241022`."""
    name = _SNAPSHOT.sub("", " ".join(name.lower().split()))
    if not name.startswith("claude"):
        return name
    parts = sorted(re.split(r"[ .-]", name), key=str.isdigit)
    return "-".join(parts).removesuffix("-0")
