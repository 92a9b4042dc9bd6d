"""The agent, and its one loop."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, Self, Unpack

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from earmark.agents import findings
from earmark.agents.callbacks import resolved
from earmark.agents.context import Context
from earmark.agents.delegation import delegate, handover
from earmark.agents.errors import InvalidOutput, SetupError, Stopped
from earmark.agents.host import Branch, Model, Settings
from earmark.agents.messages import Message, Reply, ToolResults, User
from earmark.agents.output import Output
from earmark.agents.result import OutputT
from earmark.agents.text import as_text, explain
from earmark.agents.toolbox import Toolbox, not_run
from earmark.agents.tools import Tool
from earmark.guards import Effort, Limits
from earmark.guards.amounts import Amount, parse_usd
from earmark.guards.limits import EFFORTS

DEFAULT_TOKENS = 8_192
USEFUL_TOKENS = 2_560
"""The default floor. Thinking counts as output, so less than this often buys no answer at all."""

_CUT_OFF = "Your reply was cut off by the output limit. Think less, and answer again more briefly."


class Options(TypedDict, total=False):
    """Any attribute of `Agent` can also be given to its constructor."""

    name: str
    description: str
    instructions: str
    tools: Sequence[Tool | Callable[..., Any]]
    handoffs: Sequence["Agent[Any]"]
    max_tokens: int
    min_tokens: int | None
    max_steps: int | None
    effort: Effort | None
    repairs: int
    cache: bool | None
    fallbacks: Sequence[Model]
    hosted_tools: Sequence[Mapping[str, Any]]
    extra_body: Mapping[str, Any] | None
    ceiling: Amount | None
    limits: Limits | None


class Agent(Generic[OutputT]):
    """Configuration only, so one agent serves any number of runs at once. It is fixed at its first run."""

    role = "agent"
    name = ""
    """By default the class name, in snake case."""
    description = ""
    """What it is good for, as planners and other agents are told."""
    instructions = ""
    tools: Sequence[Tool | Callable[..., Any]] = ()
    handoffs: Sequence["Agent[Any]"] = ()
    """Agents that it may hand the conversation over to, with what is left of its share."""
    output_type: type[OutputT] = str  # type: ignore[assignment]
    max_tokens = DEFAULT_TOKENS
    """The output limit of each call, thinking included."""
    min_tokens: int | None = None
    """How far the limit may be lowered to fit the money; by default to 2,560."""
    max_steps: int | None = None
    effort: Effort | None = None
    repairs = 2
    """How many times an invalid, empty or cut-off answer goes back to the model."""
    cache: bool | None = None
    """Whether to ask for prompt caching; by default if it has tools, and so takes several turns."""
    fallbacks: Sequence[Model] = ()
    """Models to move to, in order, when the provider keeps failing."""
    hosted_tools: Sequence[Mapping[str, Any]] = ()
    """Tools that the provider runs, in its own format. They need a `ceiling`."""
    extra_body: Mapping[str, Any] | None = None
    """More request fields, in the provider's format. They are checked and priced like the others."""
    ceiling: Amount | None = None
    """The most that you declare one call can cost, for features that have no provable bound."""
    limits: Limits | None = None

    def __init__(self, model: Model, *, output_type: type[OutputT] | None = None, **options: Unpack[Options]) -> None:
        self.model = model
        if unknown := options.keys() - Options.__optional_keys__:
            raise SetupError(f"An agent has no option {unknown.pop()!r}; it has {', '.join(Options.__annotations__)}.")
        vars(self).update(options)
        if output_type is not None:
            self.output_type = output_type
        self.name = self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def system_prompt(self, context: Context[Any]) -> str:
        """Override to build the instructions from `context.deps`. It may be called more than once a run."""
        return self.instructions

    def check(self, output: OutputT, context: Context[Any]) -> object:
        """Override, sync or async, to raise ValueError for an answer that should go back to the model."""
        return None

    def findings(self, messages: Sequence[Message]) -> str:
        """Override to choose what a stopped agent hands over."""
        return findings.gather(messages)

    async def work(self, branch: Branch, messages: list[Message]) -> OutputT:
        """Call the model and its tools, adding to `messages`, until it answers. Raises `Stopped` if it can't."""
        agent: Agent[Any] = self
        conversation = branch.converse(agent.settings(branch), messages)
        repairs = 0
        while True:
            reply = await conversation.reply()
            if reply.tool_calls and reply.finish == "complete" and not conversation.is_over:
                await agent.toolbox.answer(reply.tool_calls, branch, conversation)
                if agent.handoffs and (successor := agent._successor(reply)):
                    agent, repairs = successor, 0
                    conversation = branch.converse(agent.settings(branch), messages)
                continue
            if reply.tool_calls:
                conversation.add(ToolResults(not_run(reply.tool_calls, "This call was not run.")))
            try:
                output: OutputT = await agent._accept(reply, branch)
                return output
            except ValueError as error:
                problem = explain(error)
            if repairs == agent.repairs and not conversation.is_over:
                raise _unusable(branch.path, reply, problem)
            repairs += 1
            conversation.add(User(f"{problem}\n{agent._output.request or 'Give your answer.'}"))

    async def _accept(self, reply: Reply, branch: Branch) -> OutputT:
        if reply.finish == "declined":
            raise Stopped("model_declined", f"The model declined to answer {branch.path}.", reply=reply)
        if reply.finish == "cut_off":
            raise ValueError(_CUT_OFF)
        output = self._output.parse(reply.text)
        await resolved(self.check(output, Context(branch)))
        return output

    def _successor(self, reply: Reply) -> "Agent[Any] | None":
        agents = {handover(agent).name: agent for agent in self.handoffs}
        return next((agents[call.name] for call in reply.tool_calls if call.name in agents), None)

    def read(self, messages: Sequence[Message], accepted: str | None) -> OutputT | None:
        """The answer that a stored transcript ends with. `accepted` is that answer as `check` left it, in JSON."""
        last = next((message for message in reversed(messages) if isinstance(message, Reply)), Reply(""))
        output = None
        with suppress(ValueError):
            output = self._output.parse(last.text)
            if accepted is not None and as_text(output) != accepted:
                output = TypeAdapter(self.output_type).validate_json(accepted)
        return output

    @property
    def fingerprint_parts(self) -> object:
        """What must stay the same for its recorded replies to be replayed."""
        tools = [(tool.name, tool.parameters) for tool in self.toolbox.tools.values()]
        return getattr(self.model, "name", self.model), self.instructions, tools, self._output.request

    def as_tool(self, *, usd: Amount | None = None) -> Tool:
        """This agent as another's tool. Each call takes a share of `usd` from the caller; see `Context.spawn`."""
        return delegate(self, self.description, usd)

    def team(self) -> Iterator["Agent[Any]"]:
        """This agent and all that it can hand over or delegate to."""
        team: list[Agent[Any]] = [self]
        for agent in team:
            yield agent
            helpers = (getattr(tool.run, "agent", None) for tool in agent.toolbox.tools.values())
            team.extend(other for other in (*agent.handoffs, *helpers) if other and other not in team)

    def replace(self, **attributes: Any) -> Self:
        """A copy with other attributes."""
        copy = object.__new__(type(self))
        compiled = ("toolbox", "_output", "_settings")
        vars(copy).update({name: value for name, value in vars(self).items() if name not in compiled}, **attributes)
        return copy

    def settings(self, branch: Branch) -> Settings:
        instructions = self.system_prompt(Context(branch))
        if self._output.request and not self._output.schema:
            instructions = f"{instructions}\n\n{self._output.request}".lstrip()
        settings = self._settings  # read once: another thread may replace it, with another tenant's instructions
        if instructions != settings.instructions:
            # Kept, because the runtime encodes a request's fixed part once for each Settings object.
            settings = self._settings = replace(settings, instructions=instructions)
        return settings

    @cached_property
    def toolbox(self) -> Toolbox:
        if callable(self.tools) or isinstance(self.tools, Tool):
            raise SetupError(f"The tools of {self.name} must be a sequence; a tuple of one needs its comma: (tool,).")
        if other := next((agent for agent in self.handoffs if agent.output_type != self.output_type), None):
            raise SetupError(f"{other.name} would answer in place of {self.name}, so it needs the same output_type.")
        return Toolbox([*self.tools, *map(handover, self.handoffs)])

    @cached_property
    def _output(self) -> Output[OutputT]:
        return Output(self.output_type)

    @cached_property
    def _settings(self) -> Settings:
        floor = min(self.max_tokens, USEFUL_TOKENS) if self.min_tokens is None else self.min_tokens
        if type(self.max_tokens) is not int or not 0 < floor <= self.max_tokens or self.repairs < 0:
            raise SetupError(f"{self.name} needs whole numbers with 0 < min_tokens <= max_tokens and repairs >= 0.")
        if self.effort is not None and self.effort not in EFFORTS:
            raise SetupError(f"{self.effort!r} is not an effort; use one of {', '.join(EFFORTS)}.")
        limits = self.limits
        if self.max_steps is not None:
            named = limits.model_dump(exclude_unset=True) if limits else {}
            limits = Limits.model_validate({**named, "max_steps": self.max_steps})
        return Settings(
            model=self.model,
            tools=tuple(self.toolbox.tools.values()),
            schema=self._output.schema,
            max_tokens=self.max_tokens,
            min_tokens=floor,
            effort=self.effort,
            cache=bool(self.toolbox.tools) if self.cache is None else self.cache,
            fallbacks=(self.fallbacks,) if isinstance(self.fallbacks, str) else tuple(self.fallbacks),
            hosted_tools=self.hosted_tools,
            extra_body=self.extra_body or {},
            ceiling=None if self.ceiling is None else parse_usd(self.ceiling, "ceiling"),
            limits=limits,
        )


def _unusable(path: str, reply: Reply, problem: str) -> InvalidOutput:
    if reply.finish == "cut_off":
        message = f"The answers of {path} were cut off by the output limit; raise max_tokens or its share."
        return InvalidOutput("output_cut_off", message, reply=reply)
    return InvalidOutput("invalid_output", f"{path} gave no usable answer: {problem}", reply=reply)
