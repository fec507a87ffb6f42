"""Where tools act: this machine, a sandbox on it, or another one behind a command prefix."""

from .local import LocalEnvironment
from .prefix import PrefixEnvironment
from .sandbox import Sandbox

__all__ = ["LocalEnvironment", "PrefixEnvironment", "Sandbox"]
