"""Alerts, for the commands that spend money."""

import logging
import re
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from decimal import Decimal
from typing import TypeVar

import click

from earmark.agents._errors import SetupError
from earmark.orchestrator._budget.figures import parse_percent
from earmark.orchestrator._store.store import Store
from earmark.orchestrator.alerts._delivery import logger
from earmark.orchestrator.alerts._listener import DEFAULT_FRACTIONS, Alerts
from earmark.orchestrator.cli.options import F
from earmark.orchestrator.cli.terminal import one_line

T = TypeVar("T")


def alert_options(command: F) -> F:
    """Adds the parameters `alert_webhook` and `alert_at`."""
    about = "Parts of a tenant's budget to alert at. By default 80%,100%."
    command = click.option("--alert-at", metavar="PERCENTS", multiple=True, help=about)(command)
    about = "A Slack-compatible webhook. It is a secret, so prefer EARMARK_ALERT_WEBHOOK."
    return click.option("--alert-webhook", envvar="EARMARK_ALERT_WEBHOOK", metavar="URL", help=about)(command)


def alert_listeners(store: Store, webhook: str | None, at: Sequence[str]) -> list[Alerts]:
    """For `listeners=`. It is empty if no alerts were asked for."""
    if not webhook:
        if at:
            raise SetupError("--alert-at needs somewhere to send to; set EARMARK_ALERT_WEBHOOK or --alert-webhook.")
        return []
    fractions = [fraction for text in at for fraction in _fractions(text)]
    return [Alerts(store, webhook=webhook, at=fractions or DEFAULT_FRACTIONS)]


async def with_alerts(listeners: Sequence[Alerts], work: Awaitable[T]) -> T:
    """Keep them open while `work` lasts, and say on stderr what could not be sent."""
    async with AsyncExitStack() as stack:
        logger.addHandler(handler := _ToStderr())
        stack.callback(logger.removeHandler, handler)
        for alerts in listeners:
            await stack.enter_async_context(alerts)
        return await work


def _fractions(text: str) -> list[Decimal]:
    fractions = [parse_percent(part, "--alert-at") for part in re.split("[,;]", text.strip(" ,;"))]
    if not all(fractions) or fractions != sorted(fractions):  # 72,5% may be one figure with a decimal comma
        raise SetupError(f"--alert-at {text[:40]!r} must be rising percentages above zero, like 72.5%,100%.")
    return fractions


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(one_line(record.getMessage()), err=True)
