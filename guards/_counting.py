"""The two guards that count steps and retries."""

from dataclasses import dataclass

from earmark.guards._call import Call, Refusal


@dataclass(frozen=True, slots=True)
class MaxSteps:
    """Stop an agent that has used its steps."""

    limit: int

    def __call__(self, call: Call) -> Refusal | None:
        return None if call.step < self.limit or call.is_write_up else self.refusal(call.agent)

    def refusal(self, agent: str) -> Refusal:
        return Refusal(
            "max_steps_exceeded", f"{agent} used all {self.limit} steps; raise max_steps or narrow its task."
        )


@dataclass(frozen=True, slots=True)
class RetryStorm:
    """Stop retrying once retries pile up. A first attempt always passes."""

    agent_limit: int
    run_limit: int

    def __call__(self, call: Call) -> Refusal | None:
        if not call.attempt:
            return None
        if call.retries >= self.agent_limit:
            where = f"{call.retries} retries piled up in {call.agent}"
        elif call.run_retries >= self.run_limit:
            where = f"{call.run_retries} retries piled up across the run"
        else:
            return None
        return Refusal("retry_storm", f"{where}; the provider looks unwell, so try again later.")
