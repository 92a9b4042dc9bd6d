"""The names in a store, for a reader to choose from."""

from typing import NamedTuple

from earmark.orchestrator.review.selection import Selection, Source, read
from earmark.orchestrator.review.simulated import is_simulated

_MOST = 500


class KnownNames(NamedTuple):
    tenants: list[str]
    features: list[str]
    has_runs: bool
    simulated: bool


async def look_up(store: Source) -> KnownNames:
    return await read(store, _known_names)


def _known_names(selection: Selection) -> KnownNames:
    db, sql = selection.db, f"SELECT DISTINCT {{0}} FROM spend WHERE {{0}} <> '' ORDER BY 1 LIMIT {_MOST}"
    tenants, features = ([name for (name,) in db.run(sql.format(column))] for column in ("tenant", "feature"))
    return KnownNames(tenants, features, bool(db.one("SELECT 1 FROM runs LIMIT 1")), is_simulated(db))
