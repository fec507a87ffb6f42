"""One harness as several, one for each partition that a cluster's member owns."""

from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, Self

from ..storage import Storage
from .agent.extension import Extension
from .errors import InvalidInput
from .ledger.feed import Publication
from .api.harness import Harness
from .api.session import Session, close_all


class Siblings:
    """Stands in for an opening of the app's harness. Its extensions and providers open and close once, with this."""

    def __init__(self, harness: Harness[Any]) -> None:
        self._harness = harness
        self._made: list[Harness[Any]] = []
        self.opened_extensions: list[Extension] = []

    async def __aenter__(self) -> Self:
        harness = self._harness
        if harness.is_open or harness._siblings is not None:
            raise InvalidInput("This harness is open already. A cluster's member opens it by itself.")
        harness._siblings = self
        try:
            for extension in harness._options.registry.in_order():
                await harness._open_extension(self, extension)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Close the siblings first."""
        self._harness._siblings = None
        providers = self._harness._options.settings.providers.values()
        await close_all([each.close for each in reversed(self.opened_extensions)] + [each.close for each in providers])
        self.opened_extensions.clear()

    def make(self, storage: Storage, partition: int) -> Harness[Any]:
        """A harness, not yet open, with the app's providers, extensions, deps and subscribers."""
        self._made.append(_Sibling(self._harness, storage, partition))
        return self._made[-1]

    def add_tasks(self, extension: Extension) -> None:
        for each in self._made:
            if each._session is not None and each.is_open:
                each._session.add_tasks(extension)


class _Sibling(Harness[Any]):
    def __init__(self, head: Harness[Any], storage: Storage, partition: int) -> None:
        super().__init__(storage, close_grace=head._close_grace)
        self._head = head
        self._options = replace(head._options, storage=storage, partition=partition, closes_providers=False)

    def install(self, extension: Extension, *, replace: bool = False) -> Awaitable[None]:
        return self._head.install(extension, replace=replace)

    def _tell_subscribers(self, commit: Publication) -> None:
        self._head._tell_subscribers(commit)
        super()._tell_subscribers(commit)

    async def _open_extension(self, session: Session | Siblings, extension: Extension) -> None:
        session.add_tasks(extension)  # It may have been installed while the store was opening.
