"""Results as a store keeps them, so that finished work is handed back without being done again."""

from typing import Any

from earmark.agents.errors import Stopped
from earmark.agents.host import Workable
from earmark.agents.messages import Reply
from earmark.agents.result import COMPLETED, AgentResult
from earmark.agents.saving import from_saved, to_saved
from earmark.orchestrator.budget.money import Pico, optional_usd, to_pico, to_usd
from earmark.orchestrator.ledger import Account
from earmark.orchestrator.ledger.rows import ROOT, parent_of
from earmark.orchestrator.runtime.result import Result, Unfunded, conclude
from earmark.orchestrator.runtime.resume.journal import Journal
from earmark.orchestrator.runtime.resume.recovery import Recovery, is_final
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.state.run import RunState
from earmark.orchestrator.store.journal import END, Entry
from earmark.orchestrator.store.runs import Summary

_RESULT = "result"


def resume(run: RunState, journal: Journal, cap: Pico | None, extra: Pico = 0) -> None:
    """Give a run its past: its spend, its rows, and the results of the agents that have ended."""
    assumed = sum(row.charge for row in journal.rows if row.basis == "assumed")
    run.books = run.journal = journal
    run.rows, run.whole_cap = list(journal.rows), cap
    run.recovery = Recovery(journal.branches.values(), extra)
    run.account = Account(cap, None, sum(row.charge for row in journal.rows), assumed)
    for row in journal.rows:
        run.learn_from(row)
    run.results = {path: restore_agent(journal, path) for path in journal.branches}


def agent_entry(journal: Journal, result: AgentResult[Any]) -> Entry:
    """A final one has the whole transcript, and replaces the agent's steps."""
    final = is_final(result.stop_reason)
    saved = {name: getattr(result, name) for name in ("name", "stop_reason", "message", "text", "steps")}
    saved |= {"answered": result.error is None, "messages": [to_saved(each) for each in result.messages if final]}
    if result.findings != result.text and not result.completed:
        saved["findings"] = result.findings
    if isinstance(result.output, str) and result.output != result.text:
        saved["output"] = result.output
    return journal.entry(result.path, END, saved, is_final=final)


def restore_agent(journal: Journal, path: str, agent: Workable[Any] | None = None) -> AgentResult[Any] | None:
    """Without the agent, whose type would read it, the output is its text."""
    if (saved := journal.peek(path, END)) is None:
        return None
    earlier, answered = journal.branches[path], saved.pop("answered")
    messages = [from_saved(each) for each in saved.pop("messages")]
    answer = saved["text"] if saved["stop_reason"] == COMPLETED else None
    saved.setdefault("findings", saved["text"] if answer is None else "")
    output = saved.pop("output", answer)
    if answered and agent and agent.output_type is not str:
        output = agent.read(messages, answer)
    elif answered and output is None and messages and isinstance(messages[-1], Reply):
        output = messages[-1].text.strip() or None  # a write-up, which format 1 kept only in its transcript
    return AgentResult(
        path=path,
        role=earlier.role,
        output=output,
        share=optional_usd(earlier.share),
        spent=to_usd(earlier.spent),
        assumed=to_usd(earlier.assumed),
        adaptations=earlier.adaptations,
        messages=messages,
        error=None if answered else Stopped(saved["stop_reason"], saved["message"]),
        **saved,
    )


def is_finished(result: Result[Any]) -> bool:
    """Whether running it again could add nothing: its last agent has had the last word."""
    last = next((agent for agent in reversed(result.agents) if parent_of(agent.path) == ROOT), None)
    return result.status in ("complete", "partial") and last is not None and is_final(last.stop_reason)


def save_result(journal: Journal, result: Result[Any]) -> None:
    saved = {
        "status": result.status,
        "text": result.text,
        "notes": result.notes,
        "unfunded": [list(task) for task in result.unfunded],
        "messages": [to_saved(each) for each in result.messages],
    }
    journal.write(entries=[journal.entry(ROOT, _RESULT, saved)])


def restore_result(root: BranchState, journal: Journal, last: Workable[Any]) -> Result[Any]:
    saved = journal.peek(ROOT, _RESULT)
    output = None
    for path in (path for path, each in journal.branches.items() if _is_last(path, each.role, last)):
        agent = root.run_state.results[path] = restore_agent(journal, path, last)
        output = agent.output if agent and saved["status"] in ("complete", "partial") else None
    messages, unfunded = list(map(from_saved, saved["messages"])), [Unfunded(*task) for task in saved["unfunded"]]
    return conclude(root, saved["status"], output, saved["text"], messages, saved["notes"], unfunded)


def _is_last(path: str, role: str, last: Workable[Any]) -> bool:
    return parent_of(path) == ROOT and role == last.role


def summarize(root: BranchState, status: str) -> Summary:
    spent: dict[str, list[int]] = {"planner": [], "worker": [], "synthesizer": []}
    for path, result in root.run_state.results.items():
        if result and result.role in spent and parent_of(path) == ROOT:
            spent[result.role].append(to_pico(result.spent))
    summary = Summary(status, root.run_state.is_finished, ",".join(sorted(root.run_state.ran_out)))
    if not (spent["worker"] and spent["synthesizer"]):
        return summary
    return summary._replace(
        planner_spent=max(spent["planner"], default=0),
        worker_spent=max(spent["worker"]),
        workers=len(spent["worker"]),
        synthesis_spent=sum(spent["synthesizer"]),
    )
