"""A run's budget, and how it is split between the roles."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple, Self

from earmark.agents.errors import SetupError
from earmark.guards.amounts import EXACT, Amount, parse_usd
from earmark.orchestrator.budget.money import Pico, shown, to_pico

PLANNER_PERCENT = 16
RESERVE_PERCENT = 12
WORKERS = 4


class Needs(NamedTuple):
    """What each role must have to be of use, at its model's prices."""

    planner: Pico = 0
    worker: Pico = 0
    synthesis: Pico = 0
    """One attempt."""


class Split(NamedTuple):
    planner: Pico
    reserve: Pico
    workers: int
    share: Pico
    """One worker's."""


def affordable(money: Pico, each: Pico, most: int) -> int:
    return max(0, min(most, money // each)) if each else most


@dataclass(frozen=True, init=False)
class Envelope:
    """The most that a run may cost. Parts that are given are kept exactly; the others adapt to the models' prices."""

    total: Decimal | None
    """None only from `Envelope.uncapped()`."""
    planner: Decimal | None
    reserve: Decimal | None
    """Set aside for synthesis before anything is spent."""
    workers: int | None
    """How many equal shares the rest is cut into, and so how many workers run at once."""
    rebalance: bool
    """Whether returned money tops up workers that are making progress."""
    up_to: bool
    """If the run's tenant has less than `total` left, the run takes what there is instead of being refused."""

    def __init__(
        self,
        total: Amount,
        *,
        planner: Amount | None = None,
        reserve: Amount | None = None,
        workers: int | None = None,
        rebalance: bool = False,
        up_to: bool = False,
    ) -> None:
        if total is None:
            raise SetupError("A run needs a budget, like '2.50'; to run without one, say Envelope.uncapped().")
        if workers is not None and (type(workers) is not int or workers < 1):
            raise SetupError(f"workers must be a whole number of at least 1, not {workers!r}.")
        vars(self).update(
            total=parse_usd(total, "budget"),
            planner=None if planner is None else parse_usd(planner, "planner's share"),
            reserve=None if reserve is None else parse_usd(reserve, "reserve"),
            workers=workers,
            rebalance=rebalance,
            up_to=up_to,
        )
        if (set_aside := sum(to_pico(part) for part in (self.planner, self.reserve) if part)) > (self.cap or 0):
            raise SetupError(
                f"The planner's share and the reserve come to {shown(set_aside)}, more than the budget of "
                f"{shown(to_pico(total))}; lower them or raise it."
            )

    @classmethod
    def of(cls, given: "Envelope | Amount") -> "Envelope":
        return given if isinstance(given, Envelope) else cls(given)

    @classmethod
    def uncapped(cls, *, workers: int | None = None) -> Self:
        """No cap at all. Calls are still priced, guarded and recorded."""
        envelope = cls(0, workers=workers)
        vars(envelope).update(total=None, cap=None)
        return envelope

    @classmethod
    def from_plan(cls, price: Amount, *, for_models: float, runs: int, headroom: float = 2) -> Self:
        """The envelope that a subscription can afford: `price * for_models / runs`, in whole cents, times `headroom`.

        Headroom is above 1 because most runs use only part of their envelope.
        """
        if not 0 < for_models <= 1 or runs < 1 or not 1 <= headroom <= 1000:
            raise SetupError("A plan needs for_models above 0 and up to 1, at least 1 run, and headroom of 1 or more.")
        cents = EXACT.divide_int(EXACT.multiply(parse_usd(price, "price"), parse_usd(for_models).scaleb(2)), runs)
        return cls(EXACT.multiply(EXACT.divide(cents, 100), parse_usd(headroom)))

    @cached_property
    def cap(self) -> Pico | None:
        return None if self.total is None else to_pico(self.total)

    def split(self, needs: Needs) -> Split:
        """Synthesis is served first, then one worker, then the planner, then more workers."""
        total = self.cap or 0
        given = to_pico(self.planner or 0)
        if self.reserve is None:
            twice = min(2 * needs.synthesis, total // 2, total - given - needs.worker)
            reserve = min(total - given, max(total * RESERVE_PERCENT // 100, twice, needs.synthesis))
        else:
            reserve = to_pico(self.reserve)
        rest, planner = total - reserve, given
        if self.planner is None:
            planner = max(total * PLANNER_PERCENT // 100, needs.planner)
            if rest - planner < 2 * needs.worker:
                planner = needs.planner
            if rest - planner < (2 * needs.worker if self.workers is None else 1):
                planner = 0  # a plan for a single worker is not worth paying for
        workers = self.workers or affordable(rest - planner, needs.worker, WORKERS) or 1
        return Split(planner, reserve, workers, (rest - planner) // workers)
