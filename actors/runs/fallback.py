"""Which of an agent's models a request goes to. Each is asked once before the retry policy makes anyone wait."""

from collections.abc import Sequence

from msgspec import Struct

from ...storage.records import COMPACTION
from ..conversations.states import Requesting
from ..definitions.agents import models_in
from ..definitions.model import ModelError
from ..engine import Attempt


class Choice(Struct, frozen=True):
    model: str
    """ "provider/model"."""
    place: int
    has_fallback: bool
    window: int | None


def listed_models(attempt: Attempt) -> Sequence[str]:
    agent = attempt.code.agent
    return models_in((attempt.task.kind == COMPACTION and agent.summary_model) or agent.model)


def choose_model(attempt: Attempt, so_far: Requesting, first: int = 0) -> Choice:
    """The list is a ring, which begins at `first`. Models of retired providers are not in it."""
    providers = attempt.engine.config.providers
    models = [each for each in listed_models(attempt) if each.partition("/")[0] in providers]
    place = (first + so_far.passed_over) % len(models)
    provider, _, name = models[place].partition("/")
    window = providers[provider].describe(name).context_window
    return Choice(models[place], place, so_far.passed_over + 1 < len(models), window)


def falls_back(choice: Choice, so_far: Requesting, error: ModelError) -> bool:
    """Moves on to the next model, if there is one. Otherwise the list begins again, should there be a retry."""
    if so_far.deferred and error.retryable:
        return False  # Only a poll has failed, and the job goes on.
    if choice.has_fallback:
        so_far.passed_over, so_far.deferred, so_far.deferred_by = so_far.passed_over + 1, (), None
        so_far.may_recover |= error.retryable
        return True
    if so_far.passed_over:
        so_far.deferred, so_far.deferred_by = (), None
    if so_far.may_recover:
        error.retryable, error.overflow = True, False
    so_far.passed_over, so_far.may_recover = 0, False
    return False
