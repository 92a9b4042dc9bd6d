"""Checking the ledger against a vendor's own usage and cost reports, and correcting it."""

from earmark.orchestrator.reconcile._admin_api import fetch_bill
from earmark.orchestrator.reconcile._bill import Bill, Bucket, Item
from earmark.orchestrator.reconcile._comparison import Line, WrongPrice
from earmark.orchestrator.reconcile._exports import read_bill
from earmark.orchestrator.reconcile._reconciliation import Reconciliation, reconcile

__all__ = ["Bill", "Bucket", "Item", "Line", "Reconciliation", "WrongPrice", "fetch_bill", "read_bill", "reconcile"]
