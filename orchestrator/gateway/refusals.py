"""How a gateway says no."""

from aiohttp import web

from earmark.agents.errors import Stopped
from earmark.orchestrator.gateway.metrics import Metrics
from earmark.orchestrator.providers import gateway_headers
from earmark.orchestrator.runtime.attempt.client_requests import as_error
from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.encoding import encode

CIRCUIT_BREAKER = "circuit_breaker_triggered"
_OVER_BUDGET = frozenset(f"{what}_budget_exceeded" for what in ("call", "agent", "workflow", "tenant"))
_STATUSES = {
    **dict.fromkeys(("malformed_request", "malformed_header", "unbounded_cost", "unknown_model_pricing"), 400),
    **dict.fromkeys(_OVER_BUDGET, 429),
    **dict.fromkeys(("store_unavailable", "shutting_down"), 503),
    "invalid_key": 401,
    "unpriced_endpoint": 404,
    "provider_not_served": 404,
    "request_too_large": 413,
}
"""Any other refusal is a 403."""


def refusal(api: Api, stop: Stopped, metrics: Metrics) -> web.Response:
    metrics.refusals.labels(stop.reason).inc()
    if stop.reason == "store_unavailable":  # where the store is, and what ails it, is not the caller's business
        stop = Stopped(stop.reason, "The gateway can't reach its store, so nothing was sent.")
    status, headers, body = as_error(api, stop, _STATUSES.get(stop.reason, 403))
    if stop.reason in _OVER_BUDGET:
        headers[gateway_headers.REASON] = CIRCUIT_BREAKER
    elif status == 503:
        headers["x-should-retry"] = "true"
    return web.Response(status=status, body=encode(body), headers=headers, content_type="application/json")
