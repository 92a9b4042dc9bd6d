"""Getting a run into its store: held against its tenant, owned by this process, and told of its past."""

import asyncio
import secrets
from contextlib import suppress
from functools import partial

from earmark.agents.errors import RunNotPermitted
from earmark.orchestrator.budget.money import Pico, to_usd
from earmark.orchestrator.runtime.resume.journal import Journal, unavailable
from earmark.orchestrator.store import journal, runs, tenants
from earmark.orchestrator.store.batch import Write
from earmark.orchestrator.store.database import StoreUnavailable
from earmark.orchestrator.store.runs import Admission, Claim, RunRequest
from earmark.orchestrator.store.store import Store

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.2


def apply_for(run_id: str, tenant: str | None, feature: str | None, cap: Pico | None, fingerprint: str) -> RunRequest:
    if cap is not None:
        tenants.stored(to_usd(cap), "budget")
    return RunRequest(Claim(run_id, tenant or "", secrets.token_hex(12)), feature or "", cap, fingerprint)


async def admit(store: Store, application: RunRequest, holder: str | None = None) -> tuple[Admission, Journal]:
    """Raises `RunNotPermitted`, with nothing held, if the run can't start."""
    claim = application.claim
    try:
        await store._backend.serve("runtime")
        admission = await _wait_turn(store, application, holder or store._backend.lease.id)
        if admission.refusal:
            raise RunNotPermitted(admission.refusal)
        past = journal.StoredRun()
        if admission.resumed:
            past = await store._backend.read(lambda db, _: journal.load(db, claim.run, claim.tenant))
    except BaseException as error:
        if (
            store._backend.is_serving
        ):  # an application that was given up on may still land, so its withdrawal follows it
            store._backend.put(Write(claim.tenant, claim.run, rule=partial(runs.release, claim=claim, summary=None)))
        if isinstance(error, StoreUnavailable):
            raise RunNotPermitted(unavailable(error)) from None
        raise
    return admission, Journal(store, claim, past)


async def _wait_turn(store: Store, application: RunRequest, holder: str) -> Admission:
    claim = application.claim
    rule = partial(runs.admit, lease=store._backend.lease, request=application, holder=holder)
    admission = await store._backend.apply(rule, claim.tenant, claim.run)
    if admission.waits:
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(store._backend.wait_s),
                store._backend.queues.setdefault(claim.tenant, asyncio.Lock()),
            ):
                pause_s = _FIRST_PAUSE_S
                while (admission := await store._backend.apply(rule, claim.tenant, claim.run)).waits:
                    await asyncio.sleep(pause_s := min(2 * pause_s, _LONGEST_PAUSE_S))
    return admission
