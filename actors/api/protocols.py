"""What a harness and a client, and their handles, have in common. `Harness` and its handles say what each method does.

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
from ..views.watch import Watch
from .inputs import Content, WhenBusy
from .on_call import OnCall

Value = TypeVar("Value")
State = TypeVar("State", default=Any, covariant=True)

ROOT: Final = "root"


class _InConversation(HasId, Protocol):
    @property
    def conversation_id(self) -> str:
        return keys.conversation_of(self.id)


class SubmissionLike(_InConversation, Protocol):
    async def info(self) -> Answer: ...
    async def wait(self, timeout: float | None = None) -> Answer: ...
    async def withdraw(self) -> bool: ...


class TaskLike(_InConversation, Protocol):
    async def info(self) -> TaskInfo: ...
    async def wait(self, timeout: float | None = None) -> TaskInfo: ...
    async def abort(self) -> None: ...
    async def signal(self, name: str, value: Json = None, *, request_id: str | None = None) -> SignalResult: ...
    async def retry(self) -> None: ...
    async def traceback(self) -> str | None: ...


class ActorLike(Protocol[State]):
    @property
    def key(self) -> str: ...
    async def ask(
        self,
        handler: Callable[..., Awaitable[Value]] | Callable[..., Value] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> Value: ...
    async def tell(
        self,
        handler: Callable[..., Any] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        delay: float | timedelta | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> None: ...
    async def state(self) -> State: ...
    def watch(self) -> Watch[Frame]: ...
    async def delete(self, *, request_id: str | None = None) -> None: ...


class ConversationLike(HasId, Protocol):
    @property
    def name(self) -> str | None: ...
    async def submit(
        self,
        content: Content,
        *,
        request_id: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
    ) -> SubmissionLike: ...
    async def write(
        self,
        text: str = "",
        *,
        kind: str = "note",
        data: Mapping[str, Json] | None = None,
        request_id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> SubmissionLike: ...
    async def reset(
        self, text: str = "", *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> SubmissionLike: ...
    async def retry(
        self, *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> SubmissionLike: ...
    async def abort(self, *, wait: bool = True) -> None: ...
    async def delete(self, *, erase: bool = False) -> None: ...
    async def idle(self, timeout: float | None = None) -> None: ...
    async def compact(self, instructions: str | None = None) -> TaskLike: ...
    async def fork(
        self,
        name: str | None = None,
        *,
        at: HasId | str | None = None,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> "ConversationLike": ...
    async def rewind(self, before: HasId | str) -> "ConversationLike": ...
    async def import_messages(self, messages: Sequence[Message]) -> None: ...
    async def messages(self) -> list[Message]: ...
    async def configure(self, **changes: Any) -> None: ...
    async def info(self) -> ConversationInfo: ...
    async def agent(self) -> Agent: ...
    async def document(self, document: Document[Value]) -> Value: ...
    async def inbox(self) -> Sequence[SubmissionLike]: ...
    async def submission(self, request_id: str) -> SubmissionLike: ...
    def entries(
        self, *, after: HasId | str | None = None, before: HasId | str | None = None, reverse: bool = False
    ) -> AsyncGenerator[Entry, None]: ...
    async def attachments(self, entry: HasId | str) -> Sequence[Image | File]: ...
    def search(self, query: str, *, before: HasId | str | None = None) -> AsyncIterator[Entry]: ...
    async def view(self, *, window: int = WINDOW) -> Json: ...
    def watch(self, *, window: int = WINDOW) -> Watch[Frame]: ...
    def events(self, *, window: int = WINDOW) -> Watch[ConversationEvent]: ...
    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]: ...
    def watch_tasks(self) -> Watch[Frame]: ...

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


class HarnessLike(OnCall, Protocol[ItsConversation, ItsSubmission, ItsTask]):
    async def conversation(
        self,
        name: str | None = None,
        *,
        create: bool = True,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
        fork: HasId | str | None = None,
        at: HasId | str | None = None,
    ) -> ItsConversation: ...
    def conversations(
        self,
        *,
        metadata: Mapping[str, Json] | None = None,
        parent: HasId | str | None = None,
        after: HasId | str | None = None,
        reverse: bool = False,
    ) -> AsyncIterator[ConversationInfo]: ...
    async def inspect(
        self, below: HasId | str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> Inspection: ...
    def actor(self, actor: type[Actor[Value]] | str, key: str) -> ActorLike[Value]: ...
    async def document(self, document: Document[Value]) -> Value: ...
    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]: ...
    def watch_tasks(self) -> Watch[Frame]: ...
    async def close(self) -> None: ...
    def _submission(self, checked: str) -> ItsSubmission: ...
    def _task(self, checked: str) -> ItsTask: ...

    async def root(self) -> ItsConversation:
        """The conversation named "root", for programs that need just one."""
        return await self.conversation(ROOT)

    async def submission(self, submission_id: str) -> ItsSubmission:
        """Raises `NotFound` if there is none."""
        found = self._submission(checked_id(submission_id, "s"))
        await found.info()
        return found

    async def task(self, task_id: str) -> ItsTask:
        """Raises `NotFound` if there is none."""
        found = self._task(checked_id(task_id, "t"))
        await found.info()
        return found

    async def signal(
        self, task: HasId | str, name: str, value: Json = None, *, request_id: str | None = None
    ) -> SignalResult:
        """Sends a signal to a task or a tool call. See `TaskHandle.signal`."""
        return await self._task(checked_id(task, "t")).signal(name, value, request_id=request_id)
