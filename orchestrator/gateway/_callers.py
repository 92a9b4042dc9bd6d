"""Who is calling: the key decides the tenant, and headers name the work."""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from multidict import CIMultiDictProxy

from earmark.agents._errors import SetupError, Stopped
from earmark.orchestrator._budget.money import Pico
from earmark.orchestrator._ledger.rows import check_name
from earmark.orchestrator._providers import gateway_headers
from earmark.orchestrator._store import keys, tenants
from earmark.orchestrator._store.batch import Write
from earmark.orchestrator._store.database import Database
from earmark.orchestrator._store.periods import expiry
from earmark.orchestrator._store.store import Store

_TRUSTED_S = 1
"""How long a key is remembered. A call's hold checks it again, so a revoked key spends nothing even then."""
_USE_NOTED_EVERY_S = 60
_MAX_KEY_CHARS = 200
_MAX_MODELS = 200


class Caller(NamedTuple):
    key: keys.Key
    run: str
    feature: str | None
    agent: str
    run_cap: Pico | None
    input_bound: int | None
    min_output: int | None


async def create_key(
    store: Store,
    tenant: str,
    *,
    run: str | None = None,
    feature: str | None = None,
    label: str | None = None,
    expires: datetime | timedelta | None = None,
    models: Sequence[str] | None = None,
) -> str:
    """The key, which can't be read back later. With `run` or `feature`, its calls can't name another.

    `models` are the only ones that it may call, like `["gpt-5-mini", "anthropic:claude-haiku-*"]`.

    Raises `SetupError` for a tenant that would be refused, if its name looks like a mistyping of another's.
    """
    for name, what in ((tenant, "A tenant's name"), (run, "A run's id"), (feature, "A feature"), (label, "A label")):
        if name is not None:
            check_name(name, what)
    if models is not None and (isinstance(models, str) or not 0 < len(models) <= _MAX_MODELS):
        raise SetupError(f"models is a list of 1 to {_MAX_MODELS} names, like ['gpt-5-mini'], or None for any.")
    allowed = None if models is None else tuple(check_name(model, "A model's name").strip() for model in models)
    key_id, secret = keys.generate(gateway_headers.KEY_PREFIX)

    def add(db: Database, now: float) -> None:
        if (unknown := tenants.unknown(db, tenants.load(db, tenant, now))) and tenants.close_match(db, tenant):
            raise SetupError(unknown.message)
        end = None if expires is None else expiry(expires, now)
        keys.add(db, keys.Key(key_id, tenant, run, feature, now, None, label, end, models=allowed), secret)

    async with store:
        await store._backend.serve("gateway")
        await store._backend.apply(add, tenant)
    return secret


class Callers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[float, keys.Key]] = {}

    async def identify(self, headers: CIMultiDictProxy[str]) -> Caller:
        key = await self._key(headers)
        if key.expires and (expired := key.expiry_refusal(self._store._backend.now())):
            raise Stopped(expired.code, expired.message)
        try:
            run, feature, agent = (
                _name(headers, name) for name in (gateway_headers.RUN, gateway_headers.FEATURE, gateway_headers.AGENT)
            )
            cap = _one(headers, gateway_headers.RUN_CAP)
            run_cap = None if cap is None else tenants.stored(cap, gateway_headers.RUN_CAP)
            input_bound, min_output = (
                _count(headers, gateway_headers.INPUT_BOUND),
                _count(headers, gateway_headers.MIN_OUTPUT),
            )
        except ValueError as error:
            raise Stopped("malformed_header", str(error)) from None
        if run_cap is not None and not (run or key.run):
            raise Stopped(
                "malformed_header", f"{gateway_headers.RUN_CAP} needs {gateway_headers.RUN}, to say which run it caps."
            )
        for named, bound, header in (
            (run, key.run, gateway_headers.RUN),
            (feature, key.feature, gateway_headers.FEATURE),
        ):
            if named and bound and named != bound:
                raise Stopped("key_is_bound", f"This key is bound to {bound}; leave out {header}, or name that.")
        return Caller(key, key.run or run or "", key.feature or feature, agent or "", run_cap, input_bound, min_output)

    async def _key(self, headers: CIMultiDictProxy[str]) -> keys.Key:
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip())
        secret = next((each for each in offered if each.startswith(gateway_headers.KEY_PREFIX)), "")
        if 0 < len(secret) <= _MAX_KEY_CHARS:
            digest, now = keys.digest(secret), time.monotonic()
            if (known := self._known.get(digest)) and now < known[0]:
                return known[1]
            if key := await self._store._backend.apply(lambda db, _: keys.find(db, digest)):
                if self._known.get(digest) is known:  # of the requests that looked it up together, the first
                    self._note_use(key)
                self._known[digest] = now + _TRUSTED_S, key
                return key
            self._known.pop(digest, None)
        raise Stopped(keys.INVALID.code, keys.INVALID.message)

    def _note_use(self, key: keys.Key) -> None:
        backend = self._store._backend
        if backend.now() - (key.last_used or 0) >= _USE_NOTED_EVERY_S and not key.expiry_refusal(backend.now()):
            backend.put(Write(key.tenant, "", rule=partial(keys.note_use, key_id=key.id)))


def _one(headers: CIMultiDictProxy[str], name: str) -> str | None:
    if name not in headers:
        return None
    if len(values := headers.getall(name)) > 1:
        raise ValueError(f"{name} was sent more than once.")
    return values[0].strip()


def _name(headers: CIMultiDictProxy[str], name: str) -> str | None:
    if (value := _one(headers, name)) is None:
        return None
    try:
        return check_name(unquote(value, errors="strict"), name)
    except UnicodeDecodeError:
        raise ValueError(f"{name} must be UTF-8, percent-encoded.") from None


def _count(headers: CIMultiDictProxy[str], name: str) -> int | None:
    if (value := _one(headers, name)) is None:
        return None
    if not (value.isascii() and value.isdecimal() and len(value) < 10 and int(value)):
        raise ValueError(f"{name} must be a whole number of tokens, above zero.")
    return int(value)
