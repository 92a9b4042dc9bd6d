"""Telling the user which store a command changed."""

import click

from earmark.orchestrator._store.store import Store
from earmark.orchestrator.cli.terminal import one_line


def say_which(store: Store, what: str = "Changed the store") -> None:
    """On standard error, which leaves a key or JSON alone on standard output. A password is never shown."""
    click.echo(one_line(f"{what} {store._backend.name}"), err=True)
