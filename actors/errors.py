"""The kernel's errors."""

from ..storage import RepertoryError


class InvalidInput(RepertoryError, ValueError):
    """An argument cannot be used. Nothing was stored."""


class InputRefused(InvalidInput):
    """A `before_input` hook blocked the input, for the reason that is the message. Nothing was stored."""


class DefinitionError(RepertoryError, TypeError):
    """A tool, task, document, extension or change is wrongly defined."""


class NotFound(RepertoryError, LookupError):
    """The store has no such conversation, entry, submission or task."""


class ConversationBusy(RepertoryError):
    """The conversation has a live run, and the caller asked not to queue."""


class RequestConflict(RepertoryError):
    """A request id was used again with other content."""


class ReadAfterWrite(RepertoryError):
    """A change read a table after its first table write."""


class InboxStalled(RepertoryError):
    """The awaited input is queued behind a failed run, and nothing will place it until someone acts."""


class Unanswered(RepertoryError):
    """`ask` got no answer. `reason` is a code, such as "aborted" or "model_error"."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class HandlerFailed(RepertoryError):
    """The handler of an `ask` raised, or was aborted. The actor's state is as it was."""

    def __init__(self, message: str, task_id: str = "") -> None:
        super().__init__(message)
        self.task_id = task_id


class Faulted(RepertoryError):
    """A key found a task that has faulted. `harness.task(error.task_id)` gives its handle, to `retry()` it."""

    def __init__(self, message: str, task_id: str = "") -> None:
        super().__init__(message)
        self.task_id = task_id


class SelfWait(RepertoryError):
    """Code waited for a run that cannot end before that code does."""


class Superseded(RepertoryError):
    """A tool, hook or phase used its context after it was aborted, timed out or finished. Nothing was stored."""


class HarnessClosed(RepertoryError):
    """The harness is not open."""


class HarnessPoisoned(RepertoryError):
    """The outcome of a write is uncertain, so the harness has stopped. Open it again to go on from the store."""


class ToolError(RepertoryError):
    """Raised by a tool to fail with just this message."""


def describe(error: BaseException) -> str:
    """An error in one line, fit to be stored."""
    try:
        message = str(error)
    except Exception:
        message = ""
    name = type(error).__name__
    return f"{name}: {message[:10_000]}" if message else name
