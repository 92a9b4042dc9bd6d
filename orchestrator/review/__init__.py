"""After a run: where the money went. Reading a store changes nothing in it."""

from earmark.orchestrator.review.attempts import Attempt
from earmark.orchestrator.review.branches import BranchSummary
from earmark.orchestrator.review.costs import Cost
from earmark.orchestrator.review.detail import RunDetail, show
from earmark.orchestrator.review.listing import RunSummary, runs
from earmark.orchestrator.review.overview import Report, report
from earmark.orchestrator.review.spending import Spend
from earmark.orchestrator.review.splits import Suggestion

__all__ = [
    "Attempt",
    "BranchSummary",
    "Cost",
    "Report",
    "RunDetail",
    "RunSummary",
    "Spend",
    "Suggestion",
    "report",
    "runs",
    "show",
]
