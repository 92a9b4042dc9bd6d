"""Token counts and percentages, as people type them."""

import re
from decimal import Decimal

from earmark.agents._errors import SetupError
from earmark.guards._amounts import EXACT

MAX_TOKENS = 1_000_000_000
_TOKENS = re.compile(r"(\d{1,12}|[1-9]\d{0,2}(?:[,_' ]\d{3}){1,3})(\.\d{1,6})? ?([km]?)(?: ?tokens?)?", re.A)
_PERCENT = re.compile(r"(\d{1,3}(?:\.\d{1,6})?|\.\d{1,6}) ?(%|percent|per cent|pct)?", re.A)
_SCALES = {"": 1, "k": 1_000, "m": 1_000_000}


def parse_tokens(text: str, name: str) -> int:
    """Read `20000`, `20,000`, `20k` or `1.5M`. A k is a thousand, as it is in price lists."""
    if written := _TOKENS.fullmatch(_tidy(text)):
        whole, fraction, unit = re.sub(r"\D", "", written[1]), written[2] or "", written[3]
        if len(fraction) == 4 and not unit:
            raise SetupError(f"{name} {text!r} is ambiguous; write it without the point, like {whole}{fraction[1:]}.")
        count = EXACT.multiply(Decimal(whole + fraction), _SCALES[unit])
        if count == int(count) and 0 < count <= MAX_TOKENS:
            return int(count)
    raise SetupError(f"{name} {text[:40]!r} is not a number of tokens; write it like 1200, 1,200 or 20k.")


def parse_percent(text: str, name: str) -> Decimal:
    """Read `75%` or `75` as 0.75. Without its sign, a figure of up to 1 could be a fraction, and is refused."""
    written = _PERCENT.fullmatch(_tidy(text))
    if not written or (percent := Decimal(written[1])) > 100:
        raise SetupError(f"{name} {text[:40]!r} is not a percentage from 0 to 100; write it like 75% or 72.5%.")
    if 0 < percent <= 1 and not written[2]:
        meanings = f"{percentage(percent)} or {percent:f}%"
        raise SetupError(f"{name} {text!r} could mean {meanings}; write it with its percent sign.")
    return EXACT.divide(percent, 100)


def percentage(fraction: Decimal) -> str:
    return f"{EXACT.multiply(fraction, 100).normalize(EXACT):f}%"


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())
