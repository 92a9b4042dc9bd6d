"""The one path that every request to a provider takes."""

from urllib.parse import quote as percent_encoded

from earmark.agents.messages import Reply, Usage
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.ledger import Row
from earmark.orchestrator.ledger.rows import MAX_NAME_CHARS
from earmark.orchestrator.providers import gateway_headers
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.runtime.call.charge import Charge
from earmark.orchestrator.runtime.call.draft import Draft
from earmark.orchestrator.runtime.call.screening import Quote, screen


async def attempt(draft: Draft) -> Reply:
    """take the turn → bound and price → guards → hold → observer.reserving → send → settle → observer.settled"""
    scope, charge, succeeded = draft.scope, None, False
    if turn := scope.turn:
        runs_user_code = bool(scope.chain.custom) or scope.shared.observer is not None
        await turn.take(draft.holder or draft, scope.path, runs_user_code=runs_user_code)
    try:
        quote = await draft.quote()
        route, request = draft.route, draft.request
        await screen(scope, draft.kind, route.name, quote, request, draft.failures)
        charge = Charge(scope, _row(draft, quote))
        await charge.announce()
        if route.via_gateway:
            request.labels = _labels(draft, quote)
        timeout_s, send = scope.chain.limits.call_timeout_s, draft.transport.send
        draft.answer = await charge.send(timeout_s, draft.throttle, send, request, quote.limit, draft.sink)
        usage, reply = route.read(request, quote.limit, draft.answer.body)
        _settle(draft, charge, usage)
        if isinstance(reply, CallFailed):
            raise reply
        reply.usage, reply.cost = usage, to_usd(draft.spent + charge.row.charge)
        charge.reply = reply
        charge.entries = draft.record(charge.reply) if draft.record else ()
        scope.steps += 1
        succeeded = True
        return charge.reply
    except BaseException as error:
        if charge:
            charge.fail(error)
        if isinstance(error, CallFailed) and error.reason == "rate_limited" and draft.throttle:
            draft.throttle.back_off(error.retry_after_s or scope.chain.limits.backoff_s)
        raise
    finally:
        if turn:
            turn.release()
        if draft.failures or scope.retries or scope.shared.retries:
            scope.count_retries(bool(draft.failures) - succeeded)
        if charge:
            draft.spent += charge.row.charge
            await charge.report()


def _row(draft: Draft, quote: Quote) -> Row:
    route = draft.route
    draft.row = Row(
        draft.scope.shared.new_call_id(),
        draft.scope.identity,
        route.api.name,
        route.model,
        draft.kind,
        quote.hold,
        draft.failures,
        quote.input_bound,
        quote.limit,
        quote.declared,
        route.tariff.source,
        rates=route.tariff.rates(None, quote.input_bound),
    )
    return draft.row


def _labels(draft: Draft, quote: Quote) -> dict[str, str]:
    scope, run = draft.scope, draft.scope.shared
    told = {
        gateway_headers.RUN: run.id,
        gateway_headers.AGENT: scope.path[-MAX_NAME_CHARS:],
        gateway_headers.FEATURE: run.feature,
    }
    told |= {
        gateway_headers.INPUT_BOUND: str(quote.input_bound),
        gateway_headers.MIN_OUTPUT: str(max(1, min(draft.floor, quote.limit))),
    }
    if run.fixed_cap is not None:
        told[gateway_headers.RUN_CAP] = f"{to_usd(run.fixed_cap):f}"
    return {name: percent_encoded(value) for name, value in told.items() if value}


def _settle(draft: Draft, charge: Charge, usage: Usage | None) -> None:
    """At the usage, if it tells the whole cost. Otherwise at the hold, or at the part that is known if that is more."""
    route, row = draft.route, charge.row
    row.usage = usage
    cost = 0
    if usage:
        row.rates = route.rates(usage)
        cost = row.rates.cost(usage)
    if usage and route.knows_tier(usage) and not draft.request.billing.unmetered:
        charge.settle(cost, "measured")
    else:
        charge.settle(max(row.hold, cost), "assumed")
    draft.scope.shared.learn_from(row)
