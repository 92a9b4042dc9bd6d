"""The three wire formats: building, bounding and reading requests, with no I/O."""

from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.chat import Chat
from earmark.orchestrator.wire.messages import Messages
from earmark.orchestrator.wire.responses import Responses

APIS: dict[str, Api] = {api.name: api for api in (Messages(), Responses(), Chat())}
"""By the prefix that model names carry."""
