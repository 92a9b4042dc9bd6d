import pytest

from earmark.agents import Plan, Planner
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import ScriptedModel


def test_a_task_may_be_plain_text():
    [task] = Plan(tasks=[" Read it. "]).tasks
    assert (task.task, task.role, task.after, task.weight, task.optional) == ("Read it.", None, [], 1, False)


async def offered_fields(make):
    schemas = []
    await Runtime().run(make(ScriptedModel(lambda prompt: schemas.append(prompt.schema) or {"tasks": []})), "Go.", "1")
    return list(schemas[0]["$defs"]["Task"]["properties"])


async def test_only_a_graph_planner_is_offered_dependencies_and_weights():
    class Architect(Planner):
        graph = True

    assert await offered_fields(Planner) == ["task", "optional"]
    assert await offered_fields(Architect) == ["task", "after", "weight", "optional"]


async def test_a_graph_can_be_asked_for_in_the_constructor():
    assert "after" in await offered_fields(lambda model: Planner(model, graph=True))


def test_tasks_come_after_their_inputs_and_required_ones_first():
    plan = Plan(tasks=[{"task": "a", "optional": True}, {"task": "b", "after": [4]}, "c", "d"])
    assert [plan.tasks[index].task for index in plan.order()] == ["c", "d", "b", "a"]


def test_an_optional_task_that_a_required_one_needs_goes_before_other_optional_ones():
    optional = [{"task": "extra", "optional": True}, {"task": "input", "optional": True}]
    plan = Plan(tasks=[*optional, {"task": "required", "after": [2]}])
    assert [plan.tasks[index].task for index in plan.order()] == ["input", "required", "extra"]


@pytest.mark.parametrize(
    ("tasks", "problem"),
    [
        ([{"task": "a", "after": [2]}, {"task": "b", "after": [1]}], "cycle: 1 → 2 → 1"),
        ([{"task": "a", "after": [1]}], "cycle: 1 → 1"),
        ([{"task": "a", "after": [0]}], "task 0, which does not exist"),
        ([{"task": "a", "after": [2]}], "task 2, which does not exist"),
        ([{"task": "a", "weight": 0}], "greater than 0"),
        (["  "], "at least 1 character"),
    ],
)
def test_a_plan_that_cannot_be_carried_out_says_why(tasks, problem):
    with pytest.raises(ValueError, match=problem):
        Plan(tasks=tasks)
