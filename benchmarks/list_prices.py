"""Vendors' list prices of 2027-01-01 for the simulator, written out so that its bill owes nothing to Earmark's."""

from decimal import Decimal

from earmark.orchestrator.testing import Rates


def gpt(input, output, cache_read):
    """Above 272,000 input tokens, input costs twice as much and output half as much again."""
    dearer = Rates(2 * Decimal(input), Decimal("1.5") * Decimal(output), 2 * Decimal(cache_read))
    return Rates(input, output, cache_read, long_context=(272_000, dearer))


RATES = {
    "claude-fable-5-2": Rates("8", "40", "0.20"),
    "claude-opus-5-6": Rates("4", "20", "0.20"),
    "claude-sonnet-5-6": Rates("2", "10", "0.10"),
    "claude-haiku-4-5": Rates("1", "5", "0.10"),
    "claude-haiku-5-5": Rates("0.10", "0.50", "0.01", long_context=(100_000, Rates("0.50", "2.50", "0.05"))),
    "gpt-6.3-astra": gpt("8", "40", "0.40"),
    "gpt-6.2-sol": gpt("2", "10", "0.10"),
    "gpt-6.1-sol": gpt("2", "10", "0.10"),
    "gpt-6.1-terra": gpt("1", "5", "0.05"),
    "gpt-6-luna": gpt("0.10", "0.50", "0.01"),
    "gpt-5.6-terra": gpt("2", "12", "0.20"),
    "gpt-5.4": gpt("2.50", "15", "0.25"),
}


def context_window(model):
    return 200_000 if model == "claude-haiku-4-5" else 1_000_000 if model.startswith("claude") else 922_000
