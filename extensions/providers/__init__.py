"""Model providers over HTTP."""

from .anthropic import Anthropic
from .catalog import Price
from .chat import OpenAIChat
from .presets import provider_for
from .responses import OpenAIResponses

__all__ = ["Anthropic", "OpenAIChat", "OpenAIResponses", "Price", "provider_for"]
