"""Model providers over HTTP."""

from .anthropic import Anthropic as Anthropic
from .catalog import Price as Price
from .chat import OpenAIChat as OpenAIChat
from .presets import provider_for as provider_for
from .responses import OpenAIResponses as OpenAIResponses
from .vendors import PydanticAI as PydanticAI
