"""Refusing inputs while an extension that may guard them is not installed."""

from ...storage import keys
from ..engine import Engine
from ..errors import DefinitionError
from ..ledger.draft import Draft


def remember_guards(engine: Engine, tx: Draft) -> None:
    """The store keeps their names, so that a script or a deploy that lacks one cannot slip an input past it."""
    registry, stored = engine.config.registry, list(tx.get_unless_damaged(keys.GUARDS) or ())
    installed = [name for name, each in registry.extensions.items() if each.hooks["before_input"]]
    engine.input_guards = sorted({*installed, *registry.missing(stored)})
    if engine.input_guards != stored and engine.config.mode == "run":
        tx.put(keys.GUARDS, engine.input_guards)


def require_guards(engine: Engine, tx: Draft, conversation_id: str) -> None:
    """An input cannot wait for its guard as a run does, since it would be stored unchecked meanwhile."""
    selected = map(str, engine.code_of(tx, conversation_id).agent.extensions or ())
    for name in engine.config.registry.missing((*engine.input_guards, *selected)):
        raise DefinitionError(
            f"The extension {name!r} is not installed, and may have to check this input. Nothing was stored. "
            f"Install it, or if it is gone for good, pass retired=[{name!r}] to the harness."
        )
