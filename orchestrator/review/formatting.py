"""How figures read, the same in the terminal and on the page."""

from datetime import timedelta
from decimal import ROUND_FLOOR, Decimal

from earmark.guards.amounts import EXACT, dollars
from earmark.orchestrator.review.attempts import Attempt
from earmark.orchestrator.review.branches import BranchSummary
from earmark.orchestrator.review.envelopes import Shortage
from earmark.orchestrator.review.period_report import Report
from earmark.orchestrator.review.run_list import RunSummary
from earmark.orchestrator.review.splits import MIN_RUNS, PERCENTILE, Suggestion

SIMULATED = "SIMULATED: the sim_ runs come from `earmark demo --week`, and cost no money."
NO_RUNS = "This store has no runs yet; `earmark run` adds one, and `earmark demo --week` simulates a week of them."
PRUNED = "The transcripts of this run were pruned."
HOW_SPLIT = f"The sum of what each role spent at the {PERCENTILE}th percentile, with room for two holds each."
NO_SPLIT = f"A suggestion needs {MIN_RUNS} workflow runs of one feature in the period."
ASSUMED = "charged at their holds, because the provider gave no usage."
STALE = "still held. Their process fell silent. The next runtime or gateway on this store charges them, as assumed."
BREACH = "charged above their holds. Check prices, declared ceilings, and that the server honours output limits."
PERIODS = {"day": "today", "month": "this month", "lifetime": "in all"}
_TONES = {
    "good": ("complete", "completed", "answered"),
    "bad": ("failed", "aborted", "refused", "agent_error", "hold_breached", "no answer"),
    "live": ("running", "calling", "working"),
    "quiet": ("", "open", "closed", "queued", "waiting", "not run"),
}


def cents(amount: Decimal, *, down: bool = False) -> str:
    """For totals and budgets, where four places would be noise. What is left of a budget is rounded `down`."""
    rounded = amount.quantize(Decimal("0.01"), ROUND_FLOOR if down else None, context=EXACT)
    return dollars(amount) if amount < Decimal("0.1") and rounded != amount else f"${rounded:,f}"


def percent(part: Decimal | int, whole: Decimal | int | None) -> str:
    """Never 0% of something, and never 100% short of the whole."""
    if not whole:
        return ""
    exact = 100 * float(part) / float(whole)
    return "<1%" if 0 < exact < 1 else f"{min(99, round(exact)) if part < whole else round(exact):,}%"


def duration(span: timedelta) -> str:
    seconds = max(0.0, span.total_seconds())
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 or not seconds else f"{seconds * 1000:.0f} ms"


def nothing_in(report: Report) -> str:
    if report.last_active is None:
        return "Nothing has been spent there yet." if report.total.tenant or report.total.feature else NO_RUNS
    advice = "look further back" if report.since and report.last_active <= report.since.date() else "end it later"
    return f"Nothing happened in this period; the last call was on {report.last_active}, so {advice}."


def shortage(short: Shortage) -> str:
    parts = [f"{short.runs:,} run{'s' * (short.runs != 1)}"]
    parts += [f"{short.answered:,} still answered"] * bool(short.answered)
    return ", ".join(parts + [f"{short.unanswered:,} without an answer"] * bool(short.unanswered))


def answer(run: RunSummary) -> str:
    if run.status == "findings_only":
        return "findings only"
    return {True: "answered", False: "no answer", None: ""}[run.answered]


def remarks(run: RunSummary) -> list[str]:
    said = [f"{' and '.join(run.ran_out)} ran out"] if run.ran_out else []
    said += ["breach"] * bool(run.breaches) + [f"{dollars(run.assumed)} assumed"] * bool(run.assumed)
    return said + {True: ["useful"], False: ["not useful"], None: []}[run.useful]


def state(branch: BranchSummary, run: RunSummary) -> str:
    if branch.stop_reason == "closed" and branch.role:
        return "not run"
    if branch.stop_reason:
        return branch.stop_reason
    if not run.is_live:
        return "interrupted"
    return "calling" if branch.held else "" if run.status == "open" else "working" if branch.calls else "waiting"


def tone(state: str) -> str:
    """How a run's status or a branch's state is coloured: `good`, `warn`, `bad`, `live` or `quiet`."""
    return next((tone for tone, states in _TONES.items() if state in states), "warn")


def ending(attempt: Attempt) -> str:
    said = [f"retry {attempt.attempt}"] if attempt.attempt else []
    said.append(attempt.error or attempt.outcome.replace("_", " "))
    said += [attempt.basis] if attempt.basis and attempt.basis != "measured" else []
    said += ["corrected"] * bool(attempt.corrected_by)
    return ", ".join(said + ["declared"] * attempt.declared + ["breach"] * attempt.breach)


def as_code(split: Suggestion) -> str:
    return f'Envelope("{_literal(split.budget)}")'


def _literal(amount: Decimal) -> str:
    return f"{amount:.3f}".removesuffix("0")
