"""Bedrock, Vertex, Gemini's own API and the other vendors that Pydantic AI has a model for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Final

from ...actors import Emit, InvalidInput, ModelError, ModelInfo, Provider, Request, Response
from .catalog import Price, Terms, load_catalog
from .endpoint import presentable, secrets_in_environment
from .history import fitted
from .reader import reported_or_estimated
from .schemas import with_own_names

if TYPE_CHECKING:
    from pydantic_ai.models import Model

_PROTOCOL: Final = "pydantic-ai"
_ANY_FILE: Final = re.compile(".*")


class PydanticAI(Provider):
    """A vendor's models through Pydantic AI. Needs the `vendors` extra.

    Args:
        vendor: Pydantic AI's name for it, such as "bedrock" or "google", whose credentials then come from the
            environment. Or a function that makes a Pydantic AI model from a model's name.
        context_window, prices: As for the other providers.
        stall_timeout: Seconds without an event before a request is given up and retried.
    """

    def __init__(
        self,
        vendor: "str | Callable[[str], Model]",
        *,
        context_window: int | Mapping[str, int] | None = None,
        prices: Price | Mapping[str, Price] | None = None,
        stall_timeout: float = 900.0,
    ) -> None:
        if not find_spec("pydantic_ai"):
            raise InvalidInput("PydanticAI needs an extra. Run `pip install 'repertory[vendors]'`.")
        if not (isinstance(vendor, str) or callable(vendor)):
            raise InvalidInput(
                'PydanticAI takes a vendor\'s name, such as "bedrock", or a function that makes a model.'
            )
        # Both take seconds, which must not fall on a loop that is serving conversations.
        import_module(".vendor_exchange", __package__)
        load_catalog()
        self._vendor, self._stall_timeout = vendor, stall_timeout
        self._terms = Terms(context_window or {}, prices or {})
        self._models: dict[str, Model] = {}

    def _model(self, name: str) -> "Model":
        from pydantic_ai.exceptions import UserError
        from pydantic_ai.models import infer_model

        if name not in self._models:
            try:
                self._models[name] = (
                    self._vendor(name) if callable(self._vendor) else infer_model(f"{self._vendor}:{name}")
                )
            except (UserError, ImportError, ValueError) as error:
                said = presentable(str(error), secrets_in_environment())
                raise ModelError(f"Pydantic AI cannot set up the model {name}: {said}") from None
        return self._models[name]

    def describe(self, model: str) -> ModelInfo:
        try:
            address = self._model(model).base_url
        except Exception:  # The request that follows fails with it, where it is stored and shown.
            address = None
        known = self._terms.describe(address, model)
        return ModelInfo(known.context_window, known.priced, address)

    async def generate(self, request: Request, emit: Emit) -> Response:
        from .vendor_exchange import exchange

        model, sent = self._model(request.model), fitted(request, _PROTOCOL, set(), _ANY_FILE)
        try:
            reply = with_own_names(await exchange(model, sent, emit, self._stall_timeout), request.tools)
        except ModelError as error:
            error.usage = self._terms.costed(model.base_url, request.model, error.usage, {})
            raise
        usage = self._terms.costed(model.base_url, request.model, reported_or_estimated(reply, request), {})
        return replace(reply, usage=usage, native={"protocol": _PROTOCOL, **reply.native})

    async def close(self) -> None:
        models, self._models = self._models, {}
        for model in models.values():
            async with model:  # Leaving closes the connections that the model made for itself.
                pass
