"""The $2.50 workflow's figures, its tool, and the running total that a peer's hook keeps."""

from dataclasses import dataclass
from decimal import Decimal

MODEL = "claude-sonnet-4-6"
INPUT_USD, OUTPUT_USD = Decimal(3), Decimal(15)
"""Per million tokens."""
CAP, RESERVE = Decimal("2.50"), Decimal("0.30")
AT_ONCE = 4
"""How many workers run together where they queue."""
GOAL = "Survey the mine."
INSTRUCTIONS = "dig " * 20_000
REPLY_TOKENS = 1_200
CALL_USD = Decimal("0.085")
"""A little over the dearest worker call, as someone who had measured this workflow would know."""

findings = []


async def dig(page: int) -> str:
    """Find one more fact."""
    findings.append(f"FACT-{len(findings) + 1} " + "ore " * 50)
    return findings[-1]


@dataclass(eq=False)
class Purse:
    """A dollar limit, for one agent or shared by several."""

    limit: Decimal
    spent: Decimal = Decimal(0)
    last: Decimal = Decimal(0)

    def charge(self, input_tokens, output_tokens):
        self.last = (input_tokens * INPUT_USD + output_tokens * OUTPUT_USD) / 1_000_000
        self.spent += self.last

    @property
    def empty(self):
        """It looks ahead: another call like the last one must fit."""
        return self.spent + self.last > self.limit
