"""Before 2.14, pydantic can't serialize a model whose build was deferred, as the vendors' SDKs defer theirs."""

from pydantic import BaseModel, ConfigDict

from earmark.agents import Agent
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import ScriptedModel


async def test_output_of_a_type_whose_build_is_deferred_comes_back():
    class City(BaseModel):
        model_config = ConfigDict(defer_build=True)
        name: str

    agent = Agent(ScriptedModel([{"value": [{"name": "Oslo"}]}]), output_type=list[City])
    result = await Runtime().run(agent, "Name a city.", "1")
    assert (result.status, result.output[0].name) == ("complete", "Oslo") and "Oslo" in result.text
