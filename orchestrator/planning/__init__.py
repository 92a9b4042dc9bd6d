"""Before a run: what models cost, and what an envelope would buy. Nothing here calls a provider."""

from earmark.orchestrator._budget.overrides import load_prices
from earmark.orchestrator.planning._forecasts import Forecast, Share, forecast
from earmark.orchestrator.planning._pricing import Band, ListStatus, ModelPrice, list_status, price_of

__all__ = [
    "Band",
    "Forecast",
    "ListStatus",
    "ModelPrice",
    "Share",
    "forecast",
    "list_status",
    "load_prices",
    "price_of",
]
