"""Where tools act: this machine, or another one behind a command prefix."""

from .local import LocalEnvironment
from .prefix import PrefixEnvironment

__all__ = ["LocalEnvironment", "PrefixEnvironment"]
