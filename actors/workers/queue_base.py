"""Changes to Thespian's queue base, which as it comes loses track of children that are killed."""

from thespian.system import multiprocCommon
from thespian.system.transport import MultiprocessQueueTransport


def prepare_queue_base() -> None:
    """The system's processes are forks, and inherit all of it."""
    # A parent posts each child's death to its own queue, and would wait on itself at the eleventh.
    MultiprocessQueueTransport.MAX_ACTOR_QUEUESIZE = 0
    # While it handles one death, it would forget the other dead children and keep their queues open.
    multiprocCommon.MultiProcReplicator._childExited = lambda parent, address: parent.childDied()
