"""The one place where tests reach past the public names: to plant faults, count costs and test the lower floors."""

from repertory.actors.api import journal
from repertory.actors.api.lines import Lines
from repertory.actors.conversations import transcripts
from repertory.actors.conversations.states import CallState
from repertory.actors.conversations.sweeping import Sweeper
from repertory.actors.definitions.extension import InvalidArguments
from repertory.actors.ledger import actor as ledger_actor
from repertory.actors.ledger import group
from repertory.actors.ledger.changes import difference
from repertory.actors.ledger.draft import Draft
from repertory.actors.ledger.feed import Feed
from repertory.actors.ledger.group import Group
from repertory.actors.runs import streaming
from repertory.actors.runs.tool_call import ToolCalls
from repertory.actors.supervision import recovery, task_actor
from repertory.actors.supervision.conversation_actor import ConversationActor
from repertory.actors.supervision.task_actor import TaskActor
from repertory.actors.system.base import MESSAGES_PER_SLICE, AsyncioBase, ChildActorFailed, KernelActor
from repertory.actors.system.effects import Effect, EffectEnded
from repertory.actors.system.parent import Children, Idle
from repertory.actors.tasks import messages
from repertory.actors.tasks.tree import Tree
from repertory.actors.views import hub
from repertory.actors.views.conversation import ConversationView
from repertory.actors.views.document import DocumentView
from repertory.actors.views.tasks import TasksView
from repertory.actors.views.watch import view_of
from repertory.actors.workers import listener, thespian_patches
from repertory.actors.workers.link import BadSignature, Kind, Link


def engine_of(harness):
    return harness._engine()


def actor_cells(harness):
    cells = list(harness._opening._actors._top_level)
    for cell in cells:
        cells.extend(cell.children)
    return cells
