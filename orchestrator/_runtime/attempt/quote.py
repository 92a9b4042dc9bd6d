"""The worst case of a call."""

from typing import NamedTuple

from earmark.guards import Refusal
from earmark.orchestrator._budget.money import Pico


class Quote(NamedTuple):
    """The most that a call can use, and cost."""

    hold: Pico = 0
    input_bound: int = 0
    limit: int = 0
    per_input: Pico = 0
    per_output: Pico = 0
    declared: bool = False
    unpriced: Refusal | None = None

    def at(self, limit: int) -> "Quote":
        """The same call with another output limit. A declared ceiling is held whatever the limit."""
        hold = self.hold if self.declared else self.hold + (limit - self.limit) * self.per_output
        return self._replace(hold=hold, limit=limit)

    def output_within(self, money: Pico) -> int:
        """The highest output limit that `money` covers; below zero if it doesn't cover the input."""
        if self.declared or not self.per_output:
            return self.limit if self.hold <= money else -1
        return self.limit + (money - self.hold) // self.per_output
