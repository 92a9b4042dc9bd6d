"""What all the branches of one run share."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from earmark.agents.approval import Approver
from earmark.agents.events import Event
from earmark.agents.result import AgentResult
from earmark.guards import Chain, Guard, Limits
from earmark.orchestrator.ledger import Account, Row
from earmark.orchestrator.policy import Policy
from earmark.orchestrator.providers.route import Route
from earmark.orchestrator.providers.routes import Routes
from earmark.orchestrator.runtime.log import logger
from earmark.orchestrator.runtime.margin import Margin
from earmark.orchestrator.runtime.observer import CallCostObserver
from earmark.orchestrator.wire.raw import Memory

Listener: TypeAlias = Callable[[Event], object]


@dataclass(eq=False, kw_only=True)
class Run:
    id: str
    tenant: str | None
    feature: str | None
    account: Account
    routes: Routes
    guards: tuple[Guard, ...]
    observer: CallCostObserver | None
    policy: Policy | None
    approver: Approver | None
    deps: Any
    listeners: list[Listener]
    watched: bool
    """Whether routine events are wanted. Refusals and breaches are told in any case."""
    streams_text: bool = False
    status: str = "closed"
    retries: int = 0
    rows: list[Row] = field(default_factory=list)
    results: dict[str, AgentResult[Any] | None] = field(default_factory=dict)
    """By path, in the order that the branches were opened."""
    margins: dict[str, Margin] = field(default_factory=dict)
    memory: Memory = field(default_factory=Memory)
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        self._call_prefix = f"call_{secrets.token_hex(8)}_"
        self.chain: Callable[[Limits], Chain] = lru_cache(lambda limits: Chain(limits, self.guards))

    def new_call_id(self) -> str:
        return f"{self._call_prefix}{len(self.rows) + 1}"

    def widen(self, route: Route, row: Row) -> None:
        self.margins[route.name] = self.margins.get(route.name, Margin()).covering(row)

    def tell(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:  # a display must never cost a settlement
                logger.error("An event listener raised %s in run %s.", type(error).__name__, self.id)
