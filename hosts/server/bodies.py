"""The bodies of requests and responses."""

from dataclasses import dataclass, fields
from itertools import islice
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, model_validator

from ...actors import Agent, Answer, Budget, File, Submission, ThinkingLevel
from ..wire import LARGEST_PAGE

Item = TypeVar("Item")

Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list in a body. Only its first wrong item is reported, since wording a million would hold the loop."""
RequestId = Annotated[str | None, Field(min_length=1, max_length=1000, description="Makes a retry harmless.")]
Limit = Annotated[int, Query(ge=1, le=LARGEST_PAGE)]
Window = Annotated[int, Query(ge=0, le=1000, description="How many of the newest entries the view holds.")]
Seconds = Annotated[float, Query(ge=0, le=3600, description="The most seconds to wait before answering.")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _enough_to_refuse(cls, given: Any) -> Any:
        """Each unknown field makes an error of its own, and any hundred fields have some among them."""
        return dict(islice(given.items(), 100)) if isinstance(given, dict) else given


class FileBody(Body):
    """An image, or any other file."""

    data: Base64Bytes
    media_type: str = "image/png"
    name: str | None = None


class BudgetBody(Body):
    tokens: int | None = None
    cost: float | None = None
    turns: int | None = None


class AgentBody(Body):
    """A field that is null follows the harness's default."""

    model: str | list[str] | None = None
    instructions: str | None = None
    thinking: ThinkingLevel | None = None
    extensions: Items[str] | None = None
    tools: Items[str] | None = None
    directory: str | None = None
    max_turns: int | None = None
    max_tokens: int | None = None
    budget: BudgetBody | None = None
    output: dict[str, Any] | None = None
    temperature: float | None = None
    tool_choice: str | None = None
    parallel_calls: bool | None = None
    vendor_fields: dict[str, dict[str, Any]] | None = None
    summary_model: str | list[str] | None = None

    def changes(self) -> dict[str, Any]:
        given = self.model_dump(exclude_unset=True)
        return given | ({"budget": Budget(**given["budget"])} if self.budget else {})


class NewConversation(Body):
    name: str | None = None
    agent: AgentBody | None = None
    metadata: dict[str, Any] = {}

    def options(self) -> dict[str, Any]:
        return {"agent": self.agent and Agent(**self.agent.changes()), "metadata": self.metadata}


class NewFork(NewConversation):
    at: str | None = Field(default=None, description="The last entry to inherit. By default, the newest.")


class NewSubmission(Body):
    content: str | Items[str | FileBody]
    request_id: RequestId = None
    when_busy: Literal["follow_up", "steer", "reject"] = "follow_up"
    metadata: dict[str, Any] = {}

    def parts(self) -> list[str | File]:
        parts = [self.content] if isinstance(self.content, str) else self.content
        return [each if isinstance(each, str) else File(each.data, each.media_type, name=each.name) for each in parts]


class Retry(Body):
    request_id: RequestId = None
    metadata: dict[str, Any] = Field(default={}, description="It must be empty: the input keeps its sender's.")


class Reset(Body):
    request_id: RequestId = None
    metadata: dict[str, Any] = {}
    text: str = ""


class NewEntry(Reset):
    kind: str = "note"
    data: dict[str, Any] | None = None


class Compaction(Body):
    instructions: str | None = None


class Signal(Body):
    name: str
    value: Any = None
    request_id: RequestId = None


class Verdict(Body):
    allow: bool = Field(strict=True)
    reason: str = ""
    arguments: dict[str, Any] | None = Field(
        default=None, description="With `allow`, what replaces the model's arguments."
    )


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(default=None, description="If there may be more, where to go on from.")


@dataclass(frozen=True, slots=True, kw_only=True)
class SubmissionState(Answer):
    id: str
    conversation_id: str


async def state_of(submission: Submission) -> SubmissionState:
    answer = await submission.info()
    values = {each.name: getattr(answer, each.name) for each in fields(answer)}
    return SubmissionState(**values, id=submission.id, conversation_id=submission.conversation_id)


class Problem(BaseModel):
    type: str
    message: str


class Error(BaseModel):
    error: Problem
