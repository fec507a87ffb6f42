"""Which actors a caller reaches. An actor has no metadata to tell whose it is, so the app says that key by key."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from pydantic import GetPydanticSchema

from ...actors import Actor, InvalidInput
from ...actors.hosting import actor_name, checked_name


@dataclass(frozen=True, slots=True)
class Grant:
    """Opens actors of one class to a `Caller`: the one with this `key`, or all whose keys start with a `prefix`.

    Grant(Account, "ada", handlers=[Account.deposit], read=True)
    """

    actor: Annotated[type[Actor[Any]] | str, GetPydanticSchema(lambda _, schema: schema(str))]
    """The class, or its name."""
    key: str | None = None
    _: KW_ONLY
    prefix: str | None = None
    """End it with a separator, as in "acme/", or it takes in "acme2" too. An empty one stands for every key."""
    handlers: Annotated[
        Collection[Callable[..., Any] | str], GetPydanticSchema(lambda _, schema: schema(tuple[str, ...]))
    ] = ()
    """Those that it may ask and tell, as methods or by name."""
    read: bool = False
    """Whether it may read and watch the whole state."""
    delete: bool = False

    def __post_init__(self) -> None:
        if (self.key is None) == (self.prefix is None) or not isinstance(self.prefix, str | None):
            raise InvalidInput('A Grant takes either a key or a prefix, as in Grant(Account, prefix="acme/", ...).')
        if isinstance(self.handlers, str) or not isinstance(self.handlers, Collection):
            raise InvalidInput(f"A Grant's handlers are a list. Write handlers=[{self.handlers!r:.80}].")
        if not (isinstance(self.read, bool) and isinstance(self.delete, bool)):
            raise InvalidInput("A Grant's read and delete are True or False.")
        if not (self.handlers or self.read or self.delete):
            raise InvalidInput("This Grant allows nothing. Give it handlers=[...], read=True or delete=True.")
        if self.key is not None:
            checked_name(self.key, "A Grant's key")
        name, actor = actor_name(self.actor), self.actor
        handlers = [
            checked_name(getattr(each, "__name__", each), "A handler's name")
            if isinstance(actor, str)
            else actor._handler(each).name
            for each in self.handlers
        ]
        object.__setattr__(self, "actor", name)
        object.__setattr__(self, "handlers", tuple(handlers))

    def allows(self, action: str, actor: str, key: str, handler: str | None) -> bool:
        """Whether it covers this action on this actor."""
        if actor != self.actor or not (key == self.key if self.prefix is None else key.startswith(self.prefix)):
            return False
        return {"message": handler in self.handlers, "read_state": self.read, "delete_actor": self.delete}[action]
