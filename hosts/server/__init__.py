"""A harness over HTTP."""

from importlib.util import find_spec

if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
    raise ImportError("The server needs its extra. Run: pip install 'repertory[server]'")

from .app import Server
from .callers import Action, Attempt, Caller, Right
from .grants import Grant
from .running import serve

__all__ = ["Action", "Attempt", "Caller", "Grant", "Right", "Server", "serve"]
