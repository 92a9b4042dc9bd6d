"""Write the control flow yourself: outline, draft the sections in parallel, then stream an edit."""

import asyncio

from scripts import simulated

from earmark.orchestrator import Branch, Runtime, Stopped

model = simulated([{"value": ["Costs", "Comfort", "Noise"]}, "A section.", "A section.", "The edited report."])


async def draft(run: Branch, heading: str, usd: str) -> str:
    try:
        async with run.child(heading.lower(), usd=usd) as writer:
            return (await writer.call(model, f"Write the section on {heading}", max_tokens=2000)).text
    except Stopped as stop:
        print(f"{stop.reason}: {stop}")
        return f"[{heading} is missing.]"


async def main() -> None:
    async with (
        Runtime().envelope("1.00", tenant="acct_1", feature="report") as run,
        run.child("editor", usd="0.30") as editor,  # set aside first, so that the writers can't spend it
    ):
        outline = await run.call(model, "Outline a report on heat pumps", output_type=list[str], max_tokens=500)
        shares = ["0.20", "0.20", "0.01"]  # the last is too small for its call
        sections = await asyncio.gather(*(draft(run, *each) for each in zip(outline.output, shares, strict=False)))

        async with editor.stream(model, "Edit this:\n" + "\n".join(sections)) as stream:
            async for text in stream:
                print(text, end="", flush=True)
    print(f"\nSpent ${run.spent:.4f}, with ${run.remaining:.4f} left.")


asyncio.run(main())
