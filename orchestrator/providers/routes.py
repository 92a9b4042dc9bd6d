"""From a model's name to its route."""

import time
from collections.abc import Awaitable, Mapping
from datetime import date, timedelta

from earmark.agents.errors import SetupError
from earmark.agents.host import Model
from earmark.guards import Refusal
from earmark.orchestrator.budget import catalog
from earmark.orchestrator.budget.prices import Price
from earmark.orchestrator.providers.clients import CLIENT_CLASSES, is_vendor
from earmark.orchestrator.providers.names import split_name
from earmark.orchestrator.providers.route import Route
from earmark.orchestrator.providers.throttle import RateLimit, Throttle
from earmark.orchestrator.providers.transport import InProcessModel, Remotes
from earmark.orchestrator.wire import APIS

_DAY_S = 86_400
_MAX_ROUTES = 1_024


class Routes:
    def __init__(self, clients: Remotes, prices: Mapping[str, Price], rate_limits: Mapping[str, RateLimit]) -> None:
        if not all(isinstance(price, Price) for price in prices.values()):
            raise SetupError("Each of prices must be a Price, like Price('3', '15').")
        if unknown := rate_limits.keys() - CLIENT_CLASSES.keys():
            raise SetupError(f"rate_limits are per provider, anthropic or openai, not {unknown.pop()!r}.")
        self.clients = clients
        self._prices = {":".join(split_name(name)): price for name, price in prices.items()}
        self._throttles = {vendor: Throttle(rate_limits.get(vendor, RateLimit())) for vendor in CLIENT_CLASSES}
        self._routes: dict[Model, Route] = {}
        self._day = 0

    def __getitem__(self, model: Model) -> Route:
        """Raises `SetupError` if the model can't be reached. One with no price gets a route that refuses."""
        day = int(time.time() // _DAY_S)
        if day != self._day or len(self._routes) > _MAX_ROUTES:  # listed prices change at midnight, UTC
            self._routes, self._day = {}, day
        if (route := self._routes.get(model)) is None:
            route = self._routes[model] = self._named(model) if isinstance(model, str) else _in_process(model)
        return route

    def _named(self, name: str) -> Route:
        prefix, model = split_name(name)
        api, name = APIS[prefix], f"{prefix}:{model}"
        transport = self.clients.transport(api.vendor, name, prefix)
        at_vendor = is_vendor(transport.host)
        price = self._prices.get(name) or self._prices.get(f"{api.vendor}:{model}")
        tariff, unpriced = (price or Price(0, 0)).tariff(paid_writes=True), None
        if price is None:
            try:
                tariff = catalog.look_up(api.vendor, model, date(1970, 1, 1) + timedelta(self._day))
            except catalog.Unlisted as why:
                unpriced = Refusal(
                    "unknown_model_pricing",
                    f"{name[:100]} {why}; fix the name, or give its price (prices=, or --price).",
                )
        return Route(
            name=name,
            model=model,
            api=api,
            transport=transport,
            throttle=self._throttles[api.vendor],
            tariff=tariff,
            unpriced=unpriced,
            listed=at_vendor or price is None,
            regional=transport.host.endswith(".api.openai.com"),
            via_gateway=transport.is_gateway,
            countable=prefix != "openai-chat" or at_vendor or price is None,
        )

    def close(self) -> Awaitable[None]:
        """The routes are dropped at once, so a run that starts before the closing is done makes new ones."""
        self._routes.clear()
        for throttle in self._throttles.values():
            throttle.rest()
        return self.clients.close()


def _in_process(model: object) -> Route:
    if not isinstance(model, InProcessModel):
        raise SetupError(f"A model is a name like 'anthropic:claude-sonnet-5-6', not a {type(model).__name__}.")
    return Route(
        name=model.name,
        model=model.name,
        api=APIS["openai-chat"],
        transport=model,
        throttle=Throttle(RateLimit()),
        tariff=model.price.tariff(paid_writes=False),
    )
