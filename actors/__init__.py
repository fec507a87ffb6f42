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
from .agent.config import Agent, Budget, CompactionPolicy, RetryPolicy
from .agent.environment import Environment
from .agent.events import ConversationCreated, ConversationDeleted, RunEnded, RunStarted, Streamed, ToolStarted
from .agent.extension import Block, Compacting, Extension, Tool, ToolResult
from .agent.model import (
    Call,
    Deferred,
    Emit,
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
from .agent.tool_results import ERROR_CODES
from .api.contexts import Context, TaskContext, ToolContext
from .api.conversation import Conversation
from .api.documents import Document
from .api.handles import Submission, TaskHandle
from .api.harness import Event, Harness
from .api.listing import Inspection, TaskNode
from .api.pruning import Pruned
from .api.snapshots import Answer, ConversationInfo, TaskInfo, Wake
from .api.tasks import Checkpoint, Task, task
from .api.tools import tool
from .api.transaction import Transaction
from .errors import (
    ConversationBusy,
    DefinitionError,
    HarnessClosed,
    HarnessPoisoned,
    InboxStalled,
    InvalidInput,
    NotFound,
    ReadAfterWrite,
    RequestConflict,
    SelfWait,
    Superseded,
    ToolError,
    Unanswered,
)
from .ledger.documents import DocumentChanged
from .supervision.runtime import Report
from .supervision.steps import Done, Fail, Goto, Sleep, Step, Wait
from .system.clock import Clock
from .views.events import ConversationEvent, Retracted, Snapshot, TextDelta, ThinkingDelta, ToolEnded, ToolPrinted
from .views.frames import Frame, apply_ops
from .views.watch import Watch
from .workers.config import Workers

__all__ = [
    "ERROR_CODES",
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
    "Frame",
    "Goto",
    "Harness",
    "HarnessClosed",
    "HarnessPoisoned",
    "Image",
    "InboxStalled",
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
    "RunStarted",
    "SelfWait",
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
    "Superseded",
    "Task",
    "TaskContext",
    "TaskHandle",
    "TaskInfo",
    "TaskNode",
    "TextDelta",
    "ThinkingDelta",
    "ThinkingLevel",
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
    "Wait",
    "Wake",
    "Watch",
    "Workers",
    "apply_ops",
    "task",
    "tool",
]
