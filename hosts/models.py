"""The check of a model that a person names, on the command line or over HTTP."""

from typing import Any

from ..actors import Harness, InvalidInput


def require_provider(harness: Harness[Any], model: str | None) -> None:
    """The choice is stored, so a slip would leave the conversation unable to answer anybody."""
    providers = harness._kernel().settings.providers
    if model is not None and model.partition("/")[0] not in providers:
        raise InvalidInput(
            f"The app has no provider for {model:.200}. Write provider/model, with one that it has: "
            f"{', '.join(providers) or 'none'}."
        )
