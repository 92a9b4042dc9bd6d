"""Work that a tenant's, a run's or a key's limits turned away. A retry storm adds one row a minute."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from earmark.guards import Refusal
from earmark.orchestrator._store.database import Database

_KEY = "tenant, run, feature, reason, minute"
_ADD = f"({_KEY}) DO UPDATE SET times = refusals.times + excluded.times, at = excluded.at, message = excluded.message"


class RefusedWork(NamedTuple):
    tenant: str
    run: str
    feature: str
    refusal: Refusal
    """Its message is shown without `--prompts`, so it must hold only names and figures."""


def record(db: Database, now: float, refused: Sequence[RefusedWork]) -> None:
    keys = [(*each[:3], each.refusal.code, int(now // 60)) for each in refused]
    times, messages = Counter(keys), {key: each.refusal.message for key, each in zip(keys, refused, strict=True)}
    rows = [(*key, times[key], now, messages[key]) for key in sorted(times)]
    db.insert(f"refusals ({_KEY}, times, at, message)", rows, _ADD)
