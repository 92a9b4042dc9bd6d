"""The simulated provider's prices and records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from earmark.orchestrator.testing.script import Prompt

ApiName = Literal["anthropic", "openai", "openai-chat"]

SEARCH_FEE = Decimal("0.01")


@dataclass(frozen=True, slots=True)
class Usage:
    """What one request consumed."""

    input: int
    """The whole prompt, cache reads and writes included."""
    cache_read: int
    short_write: int
    long_write: int
    output: int
    """The whole output, thinking included."""
    thinking: int
    searches: int

    @property
    def cache_write(self) -> int:
        return self.short_write + self.long_write

    @property
    def uncached(self) -> int:
        return self.input - self.cache_read - self.cache_write


@dataclass(init=False, slots=True)
class Rates:
    """Dollars per million tokens.

    Cache reads default to a tenth of `input` and writes to 1.25 times it. Writes with the long TTL cost twice `input`.
    """

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal

    def __init__(
        self,
        input: str | Decimal = "3",
        output: str | Decimal = "15",
        cache_read: str | Decimal | None = None,
        cache_write: str | Decimal | None = None,
    ) -> None:
        self.input = Decimal(input)
        self.output = Decimal(output)
        self.cache_read = self.input / 10 if cache_read is None else Decimal(cache_read)
        self.cache_write = self.input * Decimal("1.25") if cache_write is None else Decimal(cache_write)

    def cost(self, usage: Usage) -> Decimal:
        microdollars = (
            usage.uncached * self.input
            + usage.cache_read * self.cache_read
            + usage.short_write * self.cache_write
            + usage.long_write * self.input * 2
            + usage.output * self.output
        )
        return microdollars / 1_000_000 + usage.searches * SEARCH_FEE


@dataclass(slots=True)
class Exchange:
    """One model request and what it was billed. Every figure is zero for a request that was not billed."""

    api: ApiName
    body: dict[str, Any] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    """Looked up without regard to case."""
    prompt: Prompt
    """Blank when the request was too malformed to read."""
    status: int | None = None
    """None until the script has answered, and for good after a `hang`."""
    input_tokens: int = 0
    """The whole prompt, cache reads and writes included, on every API."""
    cached_tokens: int = 0
    """The part of the prompt that was read from the cache."""
    output_tokens: int = 0
    cost: Decimal = Decimal(0)
