"""What a harness and a client, and their handles, have in common. Both inherit these docstrings.

To add a method to both, declare it here. If it needs only the others, write it here too.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Final, Protocol

from typing_extensions import TypeVar

from ...storage import Entry, Json, keys
from ..definitions.actors import Actor
from ..definitions.agents import Agent
from ..definitions.checks import HasId, checked_id, require_number
from ..definitions.documents import Document
from ..definitions.model import File, Image, Message
from ..errors import Unanswered
from ..tasks.waits import SignalResult
from ..views.conversation import WINDOW
from ..views.events import ConversationEvent
from ..views.frames import Frame
from ..views.infos import Answer, ConversationInfo, TaskInfo, require_answered
from ..views.listing import Inspection
from ..views.rosters import ScheduleInfo
from ..views.watch import Watch
from .inputs import Content, WhenBusy
from .on_call import OnCall

Value = TypeVar("Value")
State = TypeVar("State", default=Any, covariant=True)

ROOT: Final = "root"


class _InConversation(HasId, Protocol):
    @property
    def conversation_id(self) -> str:
        """The id of the conversation that it belongs to. Reading it does no I/O."""
        return keys.conversation_of(self.id)


class SubmissionLike(_InConversation, Protocol):
    """A `Submission` or a `RemoteSubmission`. Use it to annotate code that works with either."""

    async def info(self) -> Answer:
        """Returns where it stands now, without waiting. Raises `NotFound` if its conversation has been deleted."""

    async def wait(self, timeout: float | None = None) -> Answer:
        """Waits until it is done or unanswered, and returns the `Answer` in both cases.

        Raises `TimeoutError` after `timeout` seconds. A timeout or a cancellation ends the wait, never the work. Raises
        `InboxStalled` if it is queued behind a run that failed or was aborted.
        """

    async def withdraw(self) -> bool:
        """Takes it back if it is still queued, and says whether it did. Its request id stays taken."""


class TaskLike(_InConversation, Protocol):
    """A `TaskHandle` or a `RemoteTask`. Use it to annotate code that works with either."""

    async def info(self) -> TaskInfo:
        """Returns its status, state and outcome as they are now. Raises `NotFound` if it was pruned or deleted."""

    async def wait(self, timeout: float | None = None) -> TaskInfo:
        """Waits until it has ended. A failure is not raised, so look at the `outcome` of what is returned.

        Raises `TimeoutError` after `timeout` seconds, and the task goes on.
        """

    async def abort(self) -> None:
        """Asks it to stop, with all foreground work below it. `wait()` returns once their abort handlers have run."""

    async def signal(self, name: str, value: Json = None, *, request_id: str | None = None) -> SignalResult:
        """Wakes it if it sleeps on `name` ("delivered"), or keeps the signal until it does ("stored").

        A `request_id` that it has seen gives "duplicate". After its end, abort or deadline, a signal is "late".
        """

    async def retry(self) -> None:
        """Sets a faulted task going again from where it stopped, or sends a dead letter again.

        A live task is left alone. One that ended in another way raises `InvalidInput`.
        """

    async def traceback(self) -> str | None:
        """Returns a faulted task's whole error, or None. It may hold secrets, so show it only to operators."""


class ActorLike(Protocol[State]):
    """An `ActorHandle` or a `RemoteActor`. Use it to annotate code that works with either."""

    @property
    def key(self) -> str:
        """The key that tells this actor from the others of its class."""

    async def ask(
        self,
        handler: Callable[..., Awaitable[Value]] | Callable[..., Value] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> Value:
        """Sends a message, and returns its handler's reply. Raises `HandlerFailed` if there is none.

        The same `request_id` finds the same message. A `timeout` ends the wait, never the message.
        """

    async def tell(
        self,
        handler: Callable[..., Any] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        delay: float | timedelta | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> None:
        """Stores a message, to be handled now or after a `delay`, and does not wait for the handler.

        A message that a handler tells is sent only if that handler succeeds, in the commit that stores its state.
        """

    async def state(self) -> State:
        """Returns a private copy of its state as last committed. It does not queue behind messages."""

    def watch(self) -> Watch[Frame]:
        """Yields its state as JSON data, and then each change."""

    async def delete(self, *, request_id: str | None = None) -> None:
        """After the messages that are queued, deletes its state, request ids, delayed messages and conversations."""


class ConversationLike(HasId, Protocol):
    """A `Conversation` or a `RemoteConversation`. Use it to annotate code that works with either."""

    @property
    def name(self) -> str | None:
        """The name that it had when this handle was made, or None."""

    async def submit(
        self,
        content: Content,
        *,
        request_id: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
    ) -> SubmissionLike:
        """Stores an input for the model, and returns once it is safe. The same `request_id` finds the same submission.

        While a run is live, a "follow_up" waits for its answer, a "steer" joins it after the present tool round, and
        "reject" raises `ConversationBusy`.
        """

    async def write(
        self,
        text: str = "",
        *,
        kind: str = "note",
        data: Mapping[str, Json] | None = None,
        request_id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> SubmissionLike:
        """Adds an entry to the transcript, and asks the model nothing. The model sees only the kind "user".

        During a run, the entry is added when the present tool round or the run ends.
        """

    async def reset(
        self, text: str = "", *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> SubmissionLike:
        """Makes the model forget all that came before, and start from `text`. The transcript keeps every entry.

        A live run ends after its present tool round.
        """

    async def retry(
        self, *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> SubmissionLike:
        """After a failed or aborted run, asks the model again with no new message. Queued inputs then go on.

        Raises `ConversationBusy` if a run is live.
        """

    async def abort(self, *, wait: bool = True) -> None:
        """Withdraws queued inputs, and aborts the run and all foreground work. Background tasks go on.

        It returns once that work has ended, or with `wait=False` once the abort is stored.
        """

    async def delete(self, *, erase: bool = False) -> None:
        """Aborts all its work, then deletes it with its subagents and what was rewound. Other forks stay whole.

        `erase` takes their forks too, and has the back end rewrite its files, which holds up commits meanwhile.
        """

    async def idle(self, timeout: float | None = None) -> None:
        """Waits until it has no run and no foreground task. Raises `TimeoutError` after `timeout` seconds."""

    async def compact(self, instructions: str | None = None) -> TaskLike:
        """Starts a task that summarizes the older messages, and returns its handle.

        During a run, the summary takes effect when the present tool round or the run ends.
        """

    async def fork(
        self,
        name: str | None = None,
        *,
        at: HasId | str | None = None,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> "ConversationLike":
        """Makes a conversation that sees this one's entries up to `at` (by default, all) and shares nothing later.

        Making a named fork again finds it as it is. A name that another conversation has raises `InvalidInput`.
        """

    async def rewind(self, before: HasId | str) -> "ConversationLike":
        """Goes back to just before an entry, in a fork that takes over the name, the agent and the usage.

        This conversation stays as it is, with no name, until the fork is deleted. It must be idle.
        """

    async def import_messages(self, messages: Sequence[Message]) -> None:
        """Gives an empty conversation a history, in one commit, and asks the model nothing. It can be repeated."""

    async def messages(self) -> list[Message]:
        """Returns the whole history as a model's messages, with what was summarized or reset away and no summaries."""

    async def configure(self, **changes: Any) -> None:
        """Changes fields of the stored `Agent`, from the next request on. None goes back to the harness's default."""

    async def info(self) -> ConversationInfo:
        """Returns its name, metadata, usage and live run as they are now. Raises `NotFound` if it has been deleted."""

    async def agent(self) -> Agent:
        """Returns the stored agent, with the harness's default for what that leaves open."""

    async def document(self, document: Document[Value]) -> Value:
        """Returns a private copy of a document's value. To change the value, use a commit."""

    async def inbox(self) -> Sequence[SubmissionLike]:
        """Returns the submissions that are queued, oldest first."""

    async def submission(self, request_id: str) -> SubmissionLike:
        """Finds a submission by its request id, or raises `NotFound`."""

    def entries(
        self, *, after: HasId | str | None = None, before: HasId | str | None = None, reverse: bool = False
    ) -> AsyncGenerator[Entry, None]:
        """Yields the transcript as it stands now, inherited entries too. It is read a page at a time."""

    async def attachments(self, entry: HasId | str) -> Sequence[Image | File]:
        """Returns the images and then the files of one of the transcript's entries, with their bytes."""

    def search(self, query: str, *, before: HasId | str | None = None) -> AsyncIterator[Entry]:
        """Yields the entries whose text has all of the query's words, newest first. Compacted ones are found too."""

    async def view(self, *, window: int = WINDOW) -> Json:
        """Returns all that a screen shows, as of one commit: the newest `window` entries, run, inbox and agent."""

    def watch(self, *, window: int = WINDOW) -> Watch[Frame]:
        """Yields a frame with the view, and then one for each commit that changes it."""

    def events(self, *, window: int = WINDOW) -> Watch[ConversationEvent]:
        """Yields a `Snapshot`, and then what happens, as typed events."""

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        """Yields a document's value as JSON data, and then each change."""

    def watch_tasks(self) -> Watch[Frame]:
        """Yields its live tasks and those of its subagents, and then each change."""

    async def ask(
        self,
        content: Content,
        *,
        request_id: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
        timeout: float | None = None,
    ) -> Answer:
        """Submits and waits. Raises `Unanswered` if there is no answer."""
        require_number("A timeout", timeout, 0, optional=True)
        await self._refuse_self_wait()
        submit = partial(self.submit, content, request_id=request_id, when_busy=when_busy, metadata=metadata)
        submission = await submit()
        while True:
            answer = await submission.wait(timeout)
            try:
                return require_answered(answer)
            except Unanswered as error:
                submission = await self._after_no_answer(answer, error) or await submit()

    async def _after_no_answer(self, answer: Answer, error: Unanswered) -> SubmissionLike | None:
        raise error

    async def _refuse_self_wait(self) -> None:
        return  # Only a local handle can know which task is calling.


ItsConversation = TypeVar("ItsConversation", bound=ConversationLike, default=ConversationLike, covariant=True)
ItsSubmission = TypeVar("ItsSubmission", bound=SubmissionLike, default=SubmissionLike, covariant=True)
ItsTask = TypeVar("ItsTask", bound=TaskLike, default=TaskLike, covariant=True)


class ScheduleLike(Protocol):
    """A `ScheduleHandle` or a `RemoteSchedule`."""

    async def info(self) -> ScheduleInfo:
        """Returns when it is next due, and how its latest round went. Raises `NotFound` if there is none."""

    async def pause(self) -> None:
        """Rounds that fall due are skipped until `resume()`, across restarts too."""

    async def resume(self) -> None:
        """Undoes `pause()`, so that it starts rounds again."""

    async def ring(self, *, request_id: str | None = None) -> TaskLike:
        """Starts a round now, even if it is paused or another is running. A `request_id` starts one round."""


class HarnessLike(OnCall, Protocol[ItsConversation, ItsSubmission, ItsTask]):
    """A `Harness` or a `Client`. Use it to annotate code that works in the store's process and over HTTP alike."""

    async def conversation(
        self,
        name: str | None = None,
        *,
        create: bool = True,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
        fork: HasId | str | None = None,
        at: HasId | str | None = None,
    ) -> ItsConversation:
        """Finds the conversation with this name or id, or creates it in one commit. With no name, it is always new.

        `agent` counts only at creation. One that exists with other values in its `metadata`, or that is not the `fork`
        of that conversation, raises `InvalidInput`. With `create=False`, a missing one raises `NotFound`.
        """

    def conversations(
        self,
        *,
        metadata: Mapping[str, Json] | None = None,
        parent: HasId | str | None = None,
        after: HasId | str | None = None,
        reverse: bool = False,
    ) -> AsyncIterator[ConversationInfo]:
        """Yields conversations, oldest first: all, those with these `metadata` values, or the subagents of `parent`."""

    async def inspect(
        self, below: HasId | str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> Inspection:
        """Returns the live task tree, of the whole store or of a conversation and its subagents.

        With a `limit`, it is one flat page, whose `next` is the `after` of the next. `Inspection.of` joins pages.
        """

    def actor(self, actor: type[Actor[Value]] | str, key: str) -> ActorLike[Value]:
        """Returns the handle of the actor of this class and key. It does no I/O."""

    def schedule(self, name: str) -> ScheduleLike:
        """Returns the handle of a schedule. It does no I/O."""

    async def document(self, document: Document[Value]) -> Value:
        """Returns a private copy of a harness-wide document's value."""

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        """Yields a harness-wide document's value as JSON data, and then each change."""

    def watch_tasks(self) -> Watch[Frame]:
        """Yields all live tasks, and then each change."""

    async def close(self) -> None:
        """Lets go of the store, or of the connections to the server. No work is aborted."""

    def _submission(self, checked: str) -> ItsSubmission: ...
    def _task(self, checked: str) -> ItsTask: ...

    async def root(self) -> ItsConversation:
        """The conversation named "root", for programs that need just one."""
        return await self.conversation(ROOT)

    async def submission(self, submission_id: str) -> ItsSubmission:
        """Finds a submission by its id, or raises `NotFound`."""
        found = self._submission(checked_id(submission_id, "s"))
        await found.info()
        return found

    async def task(self, task_id: str) -> ItsTask:
        """Finds a task by its id, or raises `NotFound`."""
        found = self._task(checked_id(task_id, "t"))
        await found.info()
        return found

    async def signal(
        self, task: HasId | str, name: str, value: Json = None, *, request_id: str | None = None
    ) -> SignalResult:
        """Sends a signal to a task or a tool call. See `TaskHandle.signal`."""
        return await self._task(checked_id(task, "t")).signal(name, value, request_id=request_id)
