"""What plugs into the kernel: model providers, environments, tools and more."""

from importlib import import_module
from typing import TYPE_CHECKING

from .approvals import Approval, Approvals, Decision, Receipt
from .browser import PageContext, in_browser
from .coding import Coding
from .environments import LocalEnvironment, PrefixEnvironment, Sandbox
from .guard import Guard
from .histories import History
from .history import HistorySearch
from .mcp import MCP
from .scripted import Scripted
from .subagents import Role, Subagents
from .supervisors import Child, ChildInfo, RestartPolicy, Supervisor
from .telemetry import Telemetry

if TYPE_CHECKING:
    from .providers import Anthropic, OpenAIChat, OpenAIResponses, Price, PydanticAI, provider_for
else:

    def __getattr__(name: str) -> object:
        """The HTTP providers are a quarter of the time to import, which workers and most commands can spare."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".providers", __name__), name)


__all__ = [
    "MCP",
    "Anthropic",
    "Approval",
    "Approvals",
    "Child",
    "ChildInfo",
    "Coding",
    "Decision",
    "Guard",
    "History",
    "HistorySearch",
    "LocalEnvironment",
    "OpenAIChat",
    "OpenAIResponses",
    "PageContext",
    "PrefixEnvironment",
    "Price",
    "PydanticAI",
    "Receipt",
    "RestartPolicy",
    "Role",
    "Sandbox",
    "Scripted",
    "Subagents",
    "Supervisor",
    "Telemetry",
    "in_browser",
    "provider_for",
]
