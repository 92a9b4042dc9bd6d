"""The periods that budgets count in. Days are numbered from 1970, in UTC."""

from calendar import monthrange
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias, get_args

from earmark.agents._errors import SetupError

DAY_S = 86_400
Period: TypeAlias = Literal["day", "month", "lifetime"]
"""How often a budget starts again. Days and months are UTC."""
PERIODS: tuple[str, ...] = get_args(Period)
SPANS = {"day": "today", "month": "this month", "lifetime": "in all"}


def first_day(period: str, now: float) -> int:
    today = int(now // DAY_S)
    return {"day": today, "month": today - datetime.fromtimestamp(now, UTC).day + 1, "lifetime": 0}[period]


def period_end(period: str, now: float) -> float | None:
    """When the next period starts. A lifetime has no end."""
    if period == "lifetime":
        return None
    moment = datetime.fromtimestamp(now, UTC)
    return DAY_S * (first_day(period, now) + (1 if period == "day" else monthrange(moment.year, moment.month)[1]))


def seconds_of(moment: datetime) -> float:
    """Unix time. A moment with no zone is in UTC."""
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def expiry(given: datetime | timedelta, now: float) -> float:
    """A moment, or a span from now, that must be in the future."""
    if not isinstance(given, datetime | timedelta):
        raise SetupError(f"expires is a datetime or a timedelta, like timedelta(days=30), not {given!r:.40}.")
    end = now + given.total_seconds() if isinstance(given, timedelta) else seconds_of(given)
    if not now < end < now + 100 * 366 * DAY_S:
        today = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%d %H:%M} UTC"
        raise SetupError(f"An expiry must be in the next 100 years, and it is now {today}.")
    return end
