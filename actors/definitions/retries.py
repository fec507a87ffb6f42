"""When work that failed is tried again."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from ...storage import LimitExceeded, NotStorable
from ..errors import DefinitionError, InvalidInput, RequestConflict, SelfWait, Superseded, ToolError
from .checks import require_number, require_share

_LASTING = (DefinitionError, InvalidInput, LimitExceeded, NotStorable, RequestConflict, SelfWait, Superseded, ToolError)


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryPolicy:
    """How a task, a step, a handler, a replay-safe tool or a model request is tried again after it fails.

    The waits are durable, and double from `delay` up to `max_delay`.
    """

    retries: int = 5
    delay: float = 1.0
    max_delay: float = 60.0
    jitter: float = 0.25
    """The share of a wait that is random."""
    on: type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool] | None = None
    """The errors to retry: classes, or a function that says. By default, all but those that would only recur."""
    timeout: float | None = None
    """Seconds that one try may take. It then fails with `TimeoutError`."""

    def __post_init__(self) -> None:
        for name in ("retries", "delay", "max_delay"):
            require_number(f"RetryPolicy.{name}", getattr(self, name), 0, whole=name == "retries")
        require_share("RetryPolicy.jitter", self.jitter)
        require_number("RetryPolicy.timeout", self.timeout, 0.001, optional=True)
        classes = self.on if isinstance(self.on, tuple) else (self.on,) if isinstance(self.on, type) else ()
        sound = all(isinstance(each, type) and issubclass(each, Exception) for each in classes)
        if not sound or not (classes or self.on is None or callable(self.on)):
            raise InvalidInput(f"RetryPolicy.on is written as in (ConnectionError, TimeoutError), not {self.on!r:.80}.")

    def backoff(self, failures: int, asked: float | None = None) -> float:
        """Seconds to wait after this many failures. What a server `asked` for is honoured, for up to an hour."""
        backoff = min(self.delay * 2.0 ** min(failures - 1, 60), self.max_delay) * (1 - self.jitter * random.random())
        return min(asked, 3600.0) if asked is not None and asked > 0 else backoff

    def allows(self, error: BaseException, failures: int) -> bool:
        """Whether there is another try after `error`, which is failure number `failures`."""
        if failures > self.retries or not isinstance(error, Exception):
            return False
        if self.on is None:
            return bool(getattr(error, "retryable", not isinstance(error, _LASTING)))
        return isinstance(error, self.on) if isinstance(self.on, type | tuple) else self.on(error)


def checked_policy(what: str, policy: RetryPolicy | None) -> RetryPolicy | None:
    if not isinstance(policy, RetryPolicy | None):
        raise DefinitionError(f"{what}: retry is written as in RetryPolicy(retries=3), not {policy!r:.80}.")
    return policy
