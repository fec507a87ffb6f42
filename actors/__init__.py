"""The kernel's public names."""

from ..storage import Json, RepertoryError
from .agent.model import (
    Call,
    Deferred,
    Emit,
    Image,
    Message,
    ModelError,
    ModelInfo,
    Provider,
    Request,
    Response,
    ThinkingLevel,
    ToolSpec,
    UnknownModel,
    Usage,
)

__all__ = [
    "Call",
    "Deferred",
    "Emit",
    "Image",
    "Json",
    "Message",
    "ModelError",
    "ModelInfo",
    "Provider",
    "RepertoryError",
    "Request",
    "Response",
    "ThinkingLevel",
    "ToolSpec",
    "UnknownModel",
    "Usage",
]
