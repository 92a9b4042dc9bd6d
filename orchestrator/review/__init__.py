"""After a run: where the money went. Reading a store changes nothing in it."""

from earmark.orchestrator.review.attempts import Attempt
from earmark.orchestrator.review.branches import BranchSummary
from earmark.orchestrator.review.budgets import KeyLimits
from earmark.orchestrator.review.costs import Cost
from earmark.orchestrator.review.envelopes import RanOut, Shortage, Underused
from earmark.orchestrator.review.flagged_charges import ChargeTotal, FlaggedCharges
from earmark.orchestrator.review.period_report import Report, report
from earmark.orchestrator.review.problems import Problem
from earmark.orchestrator.review.refusals import RefusalGroup, Refusals
from earmark.orchestrator.review.run_detail import RunDetail, show
from earmark.orchestrator.review.run_list import RunSummary, runs
from earmark.orchestrator.review.savings import Savings
from earmark.orchestrator.review.spending import HostSpend, ModelSpend, Spend
from earmark.orchestrator.review.splits import Suggestion
from earmark.orchestrator.review.transcripts import RunContent, Transcript, TranscriptLine
from earmark.orchestrator.review.waits import Waiting

__all__ = [
    "Attempt",
    "BranchSummary",
    "ChargeTotal",
    "Cost",
    "FlaggedCharges",
    "HostSpend",
    "KeyLimits",
    "ModelSpend",
    "Problem",
    "RanOut",
    "RefusalGroup",
    "Refusals",
    "Report",
    "RunContent",
    "RunDetail",
    "RunSummary",
    "Savings",
    "Shortage",
    "Spend",
    "Suggestion",
    "Transcript",
    "TranscriptLine",
    "Underused",
    "Waiting",
    "report",
    "runs",
    "show",
]
