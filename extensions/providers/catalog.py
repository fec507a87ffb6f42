"""Context windows and prices, from the data that ships with genai-prices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Final

from ...actors import Json, ModelInfo, Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_GPT_OUTPUT: Final = 128_000
_PRICED_FIELDS: Final = ("service_tier", "speed")


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars for a million tokens. Cache reads and writes cost as much as input unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None


@dataclass(frozen=True, slots=True)
class Terms:
    """A provider's windows and prices: those that the user gave, or else the catalog's for a server."""

    windows: int | Mapping[str, int]
    prices: Price | Mapping[str, Price]

    def describe(self, server: str | None, model: str) -> ModelInfo:
        window = self.windows if isinstance(self.windows, int) else self.windows.get(model)
        priced = self._price(model) is not None or _listing(server, model) is not None
        return ModelInfo(window or listed_window(server, model), priced)

    def costed(
        self, server: str | None, model: str, usage: Usage, request_fields: Mapping[str, Json], searches: int = 0
    ) -> Usage:
        if price := self._price(model):
            return replace(usage, cost=_cost_at(price, usage))
        return replace(usage, cost=usage.cost or listed_cost(server, model, usage, request_fields, searches))

    def _price(self, model: str) -> Price | None:
        return self.prices if isinstance(self.prices, Price) else self.prices.get(model)


def _cost_at(price: Price, usage: Usage) -> float:
    fresh = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
    return (
        max(fresh, 0) * price.input
        + usage.output_tokens * price.output
        + usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
    ) / 1e6


def is_openai_model(model: str) -> bool:
    return re.match(r"gpt-\d|o\d", model) is not None


def load_catalog() -> None:
    """The first call is slow, which must not fall on a loop that is serving conversations."""
    _listing(None, "gpt-4o")


def listed_window(server: str | None, model: str) -> int | None:
    """`server` is the base URL, or None for one on this machine."""
    if not (listing := _listing(server, model)):
        return None
    window = listing.model.context_window
    if not window and re.fullmatch(r"gemini-[\d.]+-pro(-preview)?", model):
        # Missing from the data, and needed: Gemini can answer an overflow with a 429, which looks like a throttle.
        return 1_000_000
    if window and window >= 400_000 and re.match(r"(openai/)?gpt-[5-9]", model):
        return window - _GPT_OUTPUT  # The data counts the room that these models keep for their output.
    return window


def listed_cost(
    server: str | None, model: str, usage: Usage, request_fields: Mapping[str, Json], searches: int
) -> float:
    if not (listing := _listing(server, model)):
        return 0.0
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        web_searches=searches or None,
    )
    tier = {name: request_fields[name] for name in _PRICED_FIELDS if name in request_fields}
    return float(listing.model.calc_price(tokens, listing.provider, price_context=tier).total_price)


@lru_cache(maxsize=1024)
def _listing(server: str | None, model: str) -> "PriceCalculation | None":
    # A server that the data does not know is taken for a gateway only if the model is one that nobody else can run.
    maker = "openai" if is_openai_model(model) else {"claude": "anthropic", "gemini": "google"}.get(model[:6])
    if not (server or maker) or not find_spec("genai_prices"):
        return None
    from genai_prices import Usage, calc_price

    try:
        if server:
            return calc_price(Usage(), model, provider_api_url=server)
    except LookupError:
        pass
    try:
        return calc_price(Usage(), model, provider_id=maker) if maker else None
    except LookupError:
        return None
