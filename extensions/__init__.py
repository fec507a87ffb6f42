"""What plugs into the kernel: model providers, environments, tools and more."""

from .approvals import Approvals
from .coding import Coding
from .environments import LocalEnvironment, PrefixEnvironment
from .history import HistorySearch
from .mcp import MCP
from .providers import Anthropic, OpenAIChat, OpenAIResponses, Price, preset, provider_for
from .scripted import Scripted
from .subagents import Subagents
from .telemetry import Telemetry

__all__ = [
    "MCP",
    "Anthropic",
    "Approvals",
    "Coding",
    "HistorySearch",
    "LocalEnvironment",
    "OpenAIChat",
    "OpenAIResponses",
    "PrefixEnvironment",
    "Price",
    "Scripted",
    "Subagents",
    "Telemetry",
    "preset",
    "provider_for",
]
