"""Writing to a terminal. Text from users and models stays text."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

import click
from rich.console import Console

from earmark.agents.errors import RunNotPermitted
from earmark.agents.text import explain

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Without the characters that a terminal would obey."""
    return _CONTROL.sub("\ufffd", str(text).replace("\r\n", "\n"))


def one_line(text: object) -> str:
    return " ".join(plain(text).split())


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(value: object) -> None:
    """One line. Money is written as strings, so that no reader rounds it."""
    click.echo(json.dumps(value, default=lambda odd: f"{odd:f}" if isinstance(odd, Decimal) else str(odd)))


class BadInput(click.ClickException):
    exit_code = 2


@contextmanager
def explained() -> Iterator[None]:
    """What the user got wrong is one sentence, and not a traceback."""
    try:
        yield
    except (ValueError, RunNotPermitted) as error:
        raise BadInput(plain(explain(error))) from None
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise BadInput(plain(f"{error.filename}: {error.strerror}." if error.filename else error)) from None
