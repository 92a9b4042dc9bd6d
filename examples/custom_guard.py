"""Add two guards to the built-in nine: a function, and an object with settings."""

import asyncio
from dataclasses import dataclass

from scripts import simulated

from earmark.guards import Call, Refusal
from earmark.orchestrator import RunNotPermitted, Runtime


def no_drafts(call: Call) -> Refusal | None:
    if "DRAFT" in call.prompt:
        return Refusal("draft_in_prompt", f"The prompt of {call.agent} holds a draft; publish it first.")
    return None


@dataclass(frozen=True)
class Suspended:
    tenants: set[str]

    async def __call__(self, call: Call) -> Refusal | None:
        if call.tenant in self.tenants:
            return Refusal("tenant_suspended", f"{call.tenant} is suspended; settle its invoice.")
        return None


async def main() -> None:
    model = simulated("Sales rose.")
    requests = [("acct_1", "Sum up the report"), ("acct_1", "Sum up this DRAFT"), ("acct_2", "Sum up the report")]
    async with Runtime(guards=[no_drafts, Suspended({"acct_2"})]) as runtime:
        for tenant, prompt in requests:
            async with runtime.envelope("0.50", tenant=tenant) as run:
                try:
                    print((await run.call(model, prompt)).text)
                except RunNotPermitted as refused:
                    print(f"{refused.reason}: {refused}")
    print(f"The model was sent {model.calls} of {len(requests)} requests.")


asyncio.run(main())
