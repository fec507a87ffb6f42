"""What plugs into the kernel: model providers, environments, tools and more."""

from .approvals import Approval, Approvals, Decision, Receipt
from .coding import Coding
from .environments import LocalEnvironment, PrefixEnvironment
from .history import HistorySearch
from .mcp import MCP
from .providers import Anthropic, OpenAIChat, OpenAIResponses, Price, provider_for
from .scripted import Scripted
from .subagents import Role, Subagents
from .telemetry import Telemetry

__all__ = [
    "MCP",
    "Anthropic",
    "Approval",
    "Approvals",
    "Coding",
    "Decision",
    "HistorySearch",
    "LocalEnvironment",
    "OpenAIChat",
    "OpenAIResponses",
    "PrefixEnvironment",
    "Price",
    "Receipt",
    "Role",
    "Scripted",
    "Subagents",
    "Telemetry",
    "provider_for",
]
