"""Dollar amounts as people write and read them."""

import re
from decimal import ROUND_CEILING, Context, Decimal, InvalidOperation
from typing import TypeAlias

Amount: TypeAlias = str | int | float | Decimal

EXACT = Context(prec=60, rounding=ROUND_CEILING)
"""Money never uses the thread's decimal context, which the host may have set to round."""

MAX_USD = Decimal(1_000_000_000)
_WRITTEN = re.compile(r"\$?\s*((?:\d+|[1-9]\d{0,2}(?:,\d{3})+(?=\.)|[1-9]\d{0,2}(?:,\d{3}){2,})(?:\.\d*)?|\.\d+)", re.A)


def parse_usd(amount: Amount, name: str = "amount") -> Decimal:
    """Read `"2.50"`, `"$2.50"`, `2.5` or a Decimal, and refuse whatever could mean two things."""
    if isinstance(amount, str):
        written = _WRITTEN.fullmatch(amount.strip())
        if not written:
            problem = "is ambiguous" if "," in amount else "is not an amount of zero or more dollars"
            raise ValueError(f"The {name} {amount[:40]!r} {problem}; write it like 2.50 or $1200.")
        amount = written[1].replace(",", "")
    try:
        value = Decimal(str(amount), EXACT)
    except InvalidOperation:
        raise ValueError(f"The {name} must be a string or a number, like '2.50', not {amount!r}.") from None
    if not value.is_finite() or not 0 <= value <= MAX_USD:
        raise ValueError(f"The {name} must be between $0 and ${MAX_USD:,}, not {amount}.")
    return value.copy_abs()


def dollars(amount: Decimal) -> str:
    """Show an amount to four places, or to six when four would hide it."""
    places = Decimal("0.000001") if 0 < amount < Decimal("0.001") else Decimal("0.0001")
    return f"${amount.quantize(places, context=EXACT):f}"
