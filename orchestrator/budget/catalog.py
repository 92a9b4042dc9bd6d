"""The price list: genai-prices, read strictly. It would price a near-miss name or an unknown tier; this won't."""

import difflib
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from earmark.orchestrator.budget.money import scaled, to_pico
from earmark.orchestrator.budget.pricelist import PriceList, bundled, in_force
from earmark.orchestrator.budget.prices import WEB_SEARCH, Rates, Tariff, per_token

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_VERSIONED = re.compile(r"-(?:\d{8}|\d{4}-\d\d-\d\d|latest)$")
_OTHER_UNITS = re.compile("search|audio|realtime|transcribe|tts|image|live|whisper|embedding|moderation|^ft:")
"""Models that also bill for something other than text tokens. `search` covers deep research too."""
_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_UNDERSTOOD = {*_KEYS, "web_searches_kcount", "storage_searches_kcount"}
"""A newer list may bill for something else, which a hold would leave out. File search needs a declared ceiling."""


class Unlisted(LookupError):
    """The list has no price that can be relied on."""


def look_up(vendor: str | None, model: str, day: date) -> Tariff:
    """`vendor` is a host's id in the list. A download holds only the built-in providers' prices."""
    if vendor is None:
        raise Unlisted("has no price")
    if vendor not in (listing := in_force()).models and vendor not in (listing := bundled((vendor,))).models:
        raise Unlisted(f"has no price, since genai-prices has no host {vendor!r:.60}")
    tariff = _look_up(listing, vendor, model.lower(), day)
    listing.warn_if_stale(day)
    return tariff


@lru_cache(maxsize=1024)
def _look_up(listing: PriceList, vendor: str, name: str, day: date) -> Tariff:
    models = listing.models[vendor]
    found = next((each for each in models if each.is_match(name)), None)
    if found is None or not {name, _VERSIONED.sub("", name)} & {found.id, *_aliases(found.match)}:
        close = difflib.get_close_matches(name[:100], [each.id for each in models], n=1, cutoff=0.75)
        raise Unlisted(f"is not in the price list (the closest is {close[0]})" if close else "is not in the price list")
    return tariff_of(found, day, listing.source)


def tariff_of(model: "ModelInfo", day: date, source: str) -> Tariff:
    when = datetime.combine(day, time(), UTC)
    prices = {None: model.get_prices(when)} | {
        tier: model.get_prices(when, variant.when)
        for variant in model.price_variants or ()
        if variant.constraint is None or variant.constraint.active(when)
        if len(variant.when) == 1 and (tier := variant.when.get("service_tier") or variant.when.get("speed"))
    }
    units = {tier: {key for key, price in vars(each).items() if price is not None} for tier, each in prices.items()}
    if _OTHER_UNITS.search(model.id) or not set(_KEYS[:2]) <= units[None] <= _UNDERSTOOD:
        raise Unlisted("is billed for more than its text tokens")
    if not all(hasattr(constraint, "start_date") for constraint in constraints(model)):
        raise Unlisted("has a price that changes during the day")
    tiers = {tier: _bands(each) for tier, each in prices.items() if units[tier] <= _UNDERSTOOD}
    return Tariff(tiers, source, model.context_window)


def constraints(model: "ModelInfo") -> list[Any]:
    """When each of its prices applies."""
    conditional: list[Any] = [*(model.prices if isinstance(model.prices, list) else ()), *(model.price_variants or ())]
    return [each.constraint for each in conditional if each.constraint]


def _aliases(rule: Any) -> Iterator[str]:
    """The names that a rule spells out. A prefix counts as a whole name, not as the start of others."""
    for clause in getattr(rule, "or_", ()):
        yield from _aliases(clause)
    if name := getattr(rule, "equals", None) or getattr(rule, "starts_with", None):
        yield name.lower()


def _price(prices: "ModelPrice", key: str) -> Any:
    return vars(prices).get(key)


def _bands(prices: "ModelPrice") -> list[tuple[int, Rates]]:
    listed = [_price(prices, key) for key in _KEYS]
    starts = {0} | {tier.start for price in listed for tier in getattr(price, "tiers", ())}
    fee = _price(prices, "web_searches_kcount")
    search = scaled(to_pico(fee), 1, 1000) if fee else WEB_SEARCH
    bands = {start: _rates(*(_above(price, start) for price in listed)) for start in sorted(starts, reverse=True)}
    return [(start, rates._replace(web_search=search)) for start, rates in bands.items()]


def _above(price: Any, start: int) -> Any:
    if price is None:
        return None
    steps = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= start]
    return per_token(steps[-1] if steps else getattr(price, "base", price))


def _rates(plain: int, output: int, read: int | None, write: int | None, long_write: int | None) -> Rates:
    # The list lacks OpenAI's 12-hour writes, which cost twice the input price, as Anthropic's 1-hour ones do.
    return Rates(plain, output, plain if read is None else read, write or plain, long_write or 2 * plain)
