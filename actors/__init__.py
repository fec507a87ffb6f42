"""The kernel's public names."""

from ..storage import (
    Entry,
    Json,
    LimitExceeded,
    NotStorable,
    RepertoryError,
    StorageCorrupt,
    StorageError,
    StorageFormatError,
    StorageLocked,
    StorageRejected,
)
from .api.actors import ActorHandle
from .api.contexts import Context, TaskContext, ToolContext
from .api.conversation import Conversation
from .api.handles import Submission, TaskHandle
from .api.protocols import ActorLike, ConversationLike, HarnessLike, ScheduleLike, SubmissionLike, TaskLike
from .api.schedules import ScheduleHandle
from .api.screening import InputContext
from .api.selections import Acted
from .api.tools import tool
from .api.transaction import Transaction
from .conversations.events import ConversationCreated, ConversationDeleted, RunEnded, RunStarted, Streamed, ToolStarted
from .conversations.pruning import Pruned
from .definitions.actors import Actor, handler
from .definitions.agents import Agent, Budget, CompactionPolicy
from .definitions.config import Report
from .definitions.documents import Document
from .definitions.environment import Environment
from .definitions.extension import Block, Compacting, Extension, Tool, ToolResult
from .definitions.model import (
    Call,
    Deferred,
    Emit,
    File,
    Image,
    Message,
    ModelError,
    ModelInfo,
    Provider,
    Request,
    Response,
    ThinkingLevel,
    ToolSpec,
    UnknownModel,
    Usage,
)
from .definitions.retries import RetryPolicy
from .definitions.schedules import Schedule
from .definitions.screen import Screen
from .definitions.tasks import Checkpoint, Task, task
from .definitions.transitions import Done, Fail, Goto, Sleep, Wait
from .definitions.transitions import Transition as Step
from .definitions.workers import Workers
from .errors import (
    ConversationBusy,
    DefinitionError,
    Faulted,
    HandlerFailed,
    HarnessClosed,
    HarnessPoisoned,
    InboxStalled,
    InputRefused,
    InvalidInput,
    NotFound,
    ReadAfterWrite,
    RequestConflict,
    SelfWait,
    Superseded,
    ToolError,
    Unanswered,
)
from .harness import Event, Harness
from .ledger.changes import apply_ops
from .ledger.documents import DocumentChanged
from .runs.tool_results import ERROR_CODES
from .system.clock import Clock
from .views.events import ConversationEvent, Retracted, Snapshot, TextDelta, ThinkingDelta, ToolEnded, ToolPrinted
from .views.frames import Frame
from .views.health import Health
from .views.infos import Answer, ConversationInfo, TaskInfo, Wake
from .views.listing import Inspection, TaskNode
from .views.requests import SentRequest
from .views.rosters import ActorInfo, DeadLetter, ScheduleInfo
from .views.summaries import RunInfo, TaskSummary
from .views.timeline import Timeline, TimelineStep
from .views.usage import UsageSum
from .views.watch import Watch

__all__ = [
    "ERROR_CODES",
    "Acted",
    "Actor",
    "ActorHandle",
    "ActorInfo",
    "ActorLike",
    "Agent",
    "Answer",
    "Block",
    "Budget",
    "Call",
    "Checkpoint",
    "Clock",
    "Compacting",
    "CompactionPolicy",
    "Context",
    "Conversation",
    "ConversationBusy",
    "ConversationCreated",
    "ConversationDeleted",
    "ConversationEvent",
    "ConversationInfo",
    "ConversationLike",
    "DeadLetter",
    "Deferred",
    "DefinitionError",
    "Document",
    "DocumentChanged",
    "Done",
    "Emit",
    "Entry",
    "Environment",
    "Event",
    "Extension",
    "Fail",
    "Faulted",
    "File",
    "Frame",
    "Goto",
    "HandlerFailed",
    "Harness",
    "HarnessClosed",
    "HarnessLike",
    "HarnessPoisoned",
    "Health",
    "Image",
    "InboxStalled",
    "InputContext",
    "InputRefused",
    "Inspection",
    "InvalidInput",
    "Json",
    "LimitExceeded",
    "Message",
    "ModelError",
    "ModelInfo",
    "NotFound",
    "NotStorable",
    "Provider",
    "Pruned",
    "ReadAfterWrite",
    "RepertoryError",
    "Report",
    "Request",
    "RequestConflict",
    "Response",
    "Retracted",
    "RetryPolicy",
    "RunEnded",
    "RunInfo",
    "RunStarted",
    "Schedule",
    "ScheduleHandle",
    "ScheduleInfo",
    "ScheduleLike",
    "Screen",
    "SelfWait",
    "SentRequest",
    "Sleep",
    "Snapshot",
    "Step",
    "StorageCorrupt",
    "StorageError",
    "StorageFormatError",
    "StorageLocked",
    "StorageRejected",
    "Streamed",
    "Submission",
    "SubmissionLike",
    "Superseded",
    "Task",
    "TaskContext",
    "TaskHandle",
    "TaskInfo",
    "TaskLike",
    "TaskNode",
    "TaskSummary",
    "TextDelta",
    "ThinkingDelta",
    "ThinkingLevel",
    "Timeline",
    "TimelineStep",
    "Tool",
    "ToolContext",
    "ToolEnded",
    "ToolError",
    "ToolPrinted",
    "ToolResult",
    "ToolSpec",
    "ToolStarted",
    "Transaction",
    "Unanswered",
    "UnknownModel",
    "Usage",
    "UsageSum",
    "Wait",
    "Wake",
    "Watch",
    "Workers",
    "apply_ops",
    "handler",
    "task",
    "tool",
]
