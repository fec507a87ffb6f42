"""Providers by name."""

import os
import re
from dataclasses import dataclass
from typing import Any, Final, Unpack, cast

from ...actors import InvalidInput, Provider, UnknownModel
from .anthropic import Anthropic
from .base import HttpProvider, Options
from .chat import OpenAIChat
from .endpoint import ApiKey, is_among, missing_key
from .responses import OpenAIResponses
from .vendors import PydanticAI


@dataclass(frozen=True, slots=True)
class _Preset:
    kind: type[HttpProvider]
    base_url: str
    key_variable: str
    local: bool = False
    url_variable: str = ""


_PRESETS: Final = {
    "openai": _Preset(OpenAIResponses, OpenAIResponses._vendor_url, "OPENAI_API_KEY", url_variable="OPENAI_BASE_URL"),
    "anthropic": _Preset(Anthropic, Anthropic._vendor_url, "ANTHROPIC_API_KEY", url_variable="ANTHROPIC_BASE_URL"),
    "openrouter": _Preset(OpenAIChat, "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "gemini": _Preset(OpenAIChat, "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "ollama": _Preset(OpenAIChat, "http://127.0.0.1:11434/v1", "OLLAMA_API_KEY", local=True),
    "llama.cpp": _Preset(OpenAIChat, "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", local=True),
}
_THROUGH_PYDANTIC_AI: Final = {"bedrock": "bedrock", "vertex": "google-cloud", "google": "google"}
_NAMES: Final = ", ".join([*_PRESETS, *_THROUGH_PYDANTIC_AI])
_OLLAMA_WINDOW: Final = 4096


def provider_for(
    model: str, base_url: str | None = None, api_key: ApiKey = None, **options: Unpack[Options]
) -> Provider:
    """The provider for a "preset/model" string. Install it under the part before the first slash.

    The presets are openai, anthropic, openrouter, gemini, ollama and llama.cpp, and with the `vendors` extra bedrock,
    vertex and google. With a `base_url`, any other name gives
    a Chat Completions provider whose key is in NAME_API_KEY. The provider serves the preset's other models too.
    A preset's key goes to another `base_url` only if `key_variable` names it.
    """
    name, _, rest = model.partition("/")
    if not name or not rest:
        raise UnknownModel(
            f"Write the model as PRESET/MODEL, such as ollama/qwen3, not {model!r}. The presets: {_NAMES}."
        )
    if name in _THROUGH_PYDANTIC_AI and not base_url:
        if api_key is not None or options.keys() - {"context_window", "prices", "stall_timeout"}:
            raise InvalidInput(
                f"The preset {name} takes its credentials from the environment, and of the options only "
                "context_window, prices and stall_timeout. For more, give PydanticAI a function that makes the model."
            )
        return PydanticAI(_THROUGH_PYDANTIC_AI[name], **cast(Any, options))
    if name in _PRESETS:
        chosen = _PRESETS[name]
    elif base_url:
        variable = re.sub(r"\W", "_", name).upper() + "_API_KEY"
        taken = any(variable == each.key_variable for each in _PRESETS.values())  # As by "OpenAI" or "llama".
        chosen = _Preset(OpenAIChat, base_url, "" if taken else variable)
    else:
        raise UnknownModel(f"There is no preset {name!r}. Use one of {_NAMES}, or give a base URL.")
    from_variable = os.environ.get(chosen.url_variable)
    base_url = base_url or from_variable
    at_home = not base_url or is_among(base_url, chosen.base_url, from_variable)
    variable = options.setdefault("key_variable", chosen.key_variable if at_home else "")
    if not (chosen.local or base_url) and not str(api_key or os.environ.get(variable, "")).strip():
        raise missing_key(variable)
    if chosen.local:
        # A local server queues all but a few requests in silence, and on a CPU reads a long prompt for minutes.
        options.setdefault("max_concurrency", 8)
        options.setdefault("stall_timeout", 900)
    if name == "ollama":
        # Ollama cuts a long prompt short without a word, so compaction has to come from a window known beforehand.
        configured = os.environ.get("OLLAMA_CONTEXT_LENGTH", "")
        options.setdefault("context_window", int(configured) if configured.isdecimal() else _OLLAMA_WINDOW)
    return chosen.kind(base_url or chosen.base_url, api_key, **options)
