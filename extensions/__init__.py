"""What plugs into the kernel: model providers, environments, tools and more."""

from .environments import LocalEnvironment, PrefixEnvironment
from .providers import Anthropic, OpenAIChat, OpenAIResponses, Price, preset, provider_for
from .scripted import Scripted

__all__ = [
    "Anthropic",
    "LocalEnvironment",
    "OpenAIChat",
    "OpenAIResponses",
    "PrefixEnvironment",
    "Price",
    "Scripted",
    "preset",
    "provider_for",
]
