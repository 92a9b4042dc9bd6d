"""Figures as HTML. Templates escape everything that they are given."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from earmark.guards.amounts import dollars
from earmark.orchestrator.dashboard import charts
from earmark.orchestrator.dashboard.query import PERIODS, run_link
from earmark.orchestrator.review import BranchSummary, RunDetail, formatting

_HERE = Path(__file__).parent
_MOST_BRANCHES = 300
_STANDALONE_HEAD = re.compile(
    r'<!doctype html>.*? · Earmark( \(simulated\))?</title>\s*<meta http-equiv="Content-Security-Policy"'.encode(), re.S
)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(values)


def standalone(detail: RunDetail) -> str:
    """One run as a file that runs no script and loads nothing."""
    styles = stylesheet()
    digest = base64.b64encode(hashlib.sha256(styles.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    file = {"styles": Markup(styles), "policy": policy}
    return render("run", detail=detail, branches=detail.branches, simulated=detail.run.simulated, file=file)


def is_standalone(path: Path) -> bool:
    """Whether a file is a page that `standalone` made."""
    with path.open("rb") as file:
        return bool(_STANDALONE_HEAD.match(file.read(16_384)))


def branches_to_show(branches: Sequence[BranchSummary]) -> list[BranchSummary]:
    """As much of a large tree as a live page can bear: its top, and what is at work or went wrong."""
    ranked = sorted(branches, key=lambda each: (each.depth, not each.held, each.stop_reason == "completed"))
    kept = {branch.path for branch in ranked[:_MOST_BRANCHES]}
    return [branch for branch in branches if branch.path in kept]


def asset(name: str) -> str:
    return (_HERE / "static" / name).read_text(encoding="utf-8")


def stylesheet() -> str:
    return asset("frame.css") + asset("figures.css")


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_HERE / "templates", _HERE / "static"]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(formatting=formatting, charts=charts, run_link=run_link, periods=PERIODS, file=None)
    templates.filters.update(
        cents=lambda amount: "" if amount is None else formatting.cents(amount),
        dollars=lambda amount: "" if amount is None else dollars(amount),
        tick=lambda amount: formatting.cents(amount).removesuffix(".00"),
        n="{:,}".format,
        spaced=lambda code: code.replace("_", " "),
        day=lambda moment: f"{moment:%b} {moment.day}",
        minute=lambda moment: f"{moment:%b} {moment.day}, {moment:%H:%M}",
    )
    return templates
