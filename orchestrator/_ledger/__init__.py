"""The books: accounts in a tree, and one row for each attempt."""

from earmark.orchestrator._ledger.account import Account, Overdrawn
from earmark.orchestrator._ledger.rows import Basis, CallReservation, CallSettlement, Outcome, Row

__all__ = ["Account", "Basis", "CallReservation", "CallSettlement", "Outcome", "Overdrawn", "Row"]
