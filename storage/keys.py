"""Ids, and the key of each row. A key is printable ASCII: its family, a slash, then its parts.

An id is a kind letter, the partition, the conversation's number and, for what lives in a conversation, its own
number: `c0_2ff` holds the entry `e0_2ff_3100`. Numbers come from one counter per partition, and sort as text. So all
of a conversation's rows in a family share a prefix, and the ids of a transcript ascend, across forks too.
"""

import hashlib
import json
import re
from functools import lru_cache
from typing import Final, Literal
from urllib.parse import quote

from .values import Json

CLOCK: Final = "clock"
CONVERSATIONS: Final = "conversation/"
TASKS: Final = "task/"
LIVE: Final = "live/"
READY: Final = "ready/"
RUNS: Final = "run/"
"""The prefix of the runs that have not ended, by the millisecond of their start."""
TIMERS: Final = "timer/"
DEAD_LETTERS: Final = "dead/"
ENDED: Final = "ended/"
INBOXES: Final = "inbox/"
ACTORS: Final = "actor/"
SWEEPS: Final = "sweep/"
"""The prefix of the deleted conversations that still have rows to be cleared away."""
RECLAIM: Final = "reclaim"
"""Holds the number of the commit that asked for space to be given back, until it has been."""
GUARDS: Final = "guards"
"""Holds the names of the extensions that check this store's inputs."""

_NUMBER = "[1-9a-f][0-9a-f]+"
_ID = re.compile(rf"c[0-9]{{1,5}}_{_NUMBER}|[est][0-9]{{1,5}}_{_NUMBER}_{_NUMBER}")
_LONGEST_SEGMENT = 200
_PLAIN = re.compile(rf"[\w.:=@-]{{1,{_LONGEST_SEGMENT}}}", re.ASCII)

IdKind = Literal["c", "e", "s", "t"]


def ordinal(number: int) -> str:
    """Hex digits behind their count, which sort as text in numeric order."""
    digits = f"{number:x}"
    return f"{len(digits):x}{digits}"


def from_ordinal(text: str) -> int:
    return int(text[1:], 16)


def conversation_id(partition: int, number: int) -> str:
    return f"c{partition}_{ordinal(number)}"


def home_id(partition: int | None) -> str:
    """Stands in for the conversation of tasks that have none: messages to actors, schedules, and what those start."""
    return conversation_id(partition or 0, 0)


def is_home(conversation: str) -> bool:
    return conversation.endswith("_10")


@lru_cache(4096)
def actor_id(kind: str, key: str | None) -> str:
    """With no key, the start of the ids of a kind. A kind's name is a Python identifier."""
    return f"a.{segment(kind)}.{'' if key is None else segment(key)}"


def pinned_actors(partition: int | None) -> str:
    """The prefix of the classes that had actors here before the store was a cluster's. Theirs all stay here."""
    return f"{memos(home_id(partition))}pinned/"


def member_id(kind: IdKind, conversation: str, number: int) -> str:
    """The id of an entry, submission or task of `conversation`."""
    return f"{kind}{conversation[1:]}_{ordinal(number)}"


def is_id(text: object, kind: IdKind) -> bool:
    return isinstance(text, str) and len(text) < 64 and text.startswith(kind) and _ID.fullmatch(text) is not None


@lru_cache(4096)
def conversation_of(member: str) -> str:
    return "c" + member[1 : member.rindex("_")]


def number_of(any_id: str) -> str:
    """It sorts in the order of creation, whatever the kind and the conversation."""
    return any_id.rpartition("_")[2]


def partition_of(any_id: str) -> int:
    return int(any_id[1 : any_id.index("_")])


def segment(text: str) -> str:
    """Any text as one part of a key, of bounded length. Different texts give different parts."""
    if _PLAIN.fullmatch(text):
        return text
    quoted = quote(text, safe=":=@", errors="surrogatepass")
    return quoted if len(quoted) <= _LONGEST_SEGMENT else "#" + hashlib.sha256(quoted.encode()).hexdigest()


def end_of(prefix: str) -> str:
    """The exclusive end of the keys that start with `prefix`."""
    return prefix + "\x7f"


def just_after(key: str) -> str:
    """The least key that is greater than this one, since a space is the smallest character of a key."""
    return key + " "


def family(key: str) -> str:
    return key.partition("/")[0]


def last_part(key: str) -> str:
    return key.rpartition("/")[2]


def members(key_family: str, kind: IdKind, conversation: str) -> str:
    """The prefix of a family's rows that are keyed by a conversation's entries, submissions or tasks."""
    return f"{key_family}/{kind}{conversation[1:]}_"


# Rows that hold a record.


def conversation(conversation_id: str) -> str:
    return CONVERSATIONS + conversation_id


def entry(entry_id: str) -> str:
    return "entry/" + entry_id


def submission(submission_id: str) -> str:
    return "submission/" + submission_id


def task(task_id: str) -> str:
    return TASKS + task_id


def documents(owner: str) -> str:
    return f"document/{owner}/"


def document(owner: str, name: str) -> str:
    """`owner` is a conversation's id, a task's id, or "harness"."""
    return f"document/{owner}/{segment(name)}"


def revision(owner: str, name: str, number: int) -> str:
    return f"revision/{owner}/{segment(name)}/{ordinal(number)}"


def revisions_of(document_key: str) -> str:
    return f"revision/{document_key.partition('/')[2]}/"


def task_fields(task_id: str) -> str:
    """The prefix of a task's large fields, by their names."""
    return f"field/{task_id}/"


def blob(blob_id: str) -> str:
    return "blob/" + blob_id


# Rows that hold plain data.


def holders(blob_id: str) -> str:
    """Holds the number of a blob's `hold` rows."""
    return "holders/" + blob_id


def name(conversation_name: str) -> str:
    """Holds the conversation's id."""
    return "name/" + segment(conversation_name)


def requests(conversation_id: str) -> str:
    return f"request/{conversation_id}/"


def request(conversation_id: str, request_id: str) -> str:
    """Holds the submission's id."""
    return requests(conversation_id) + segment(request_id)


def inbox(conversation_id: str) -> str:
    return f"{INBOXES}{conversation_id}/"


def inbox_slot(conversation_id: str, lane: str, number: int) -> str:
    """Holds a queued submission's id."""
    return f"{inbox(conversation_id)}{lane}/{ordinal(number)}"


def memos(owner: str) -> str:
    return f"memo/{owner}/"


def memo(owner: str, purpose: str, memo_key: str) -> str:
    """Holds `{"value": ...}`. `owner` is a task's id, or a conversation's."""
    return f"{memos(owner)}{purpose}/{segment(memo_key)}"


def piece(task_id: str, number: int) -> str:
    """Holds `[channel, text]`: a piece of a live task's streamed progress."""
    return f"piece/{task_id}/{ordinal(number)}"


def setup(digest: str) -> str:
    """Holds the tools and settings of the requests whose responses name this digest."""
    return "setup/" + digest


def usage(series: Literal["plain", "tagged", "by", "undated"]) -> str:
    """The prefix of rows that hold what was used. They outlast conversations.

    Work with no metadata is summed by the hour in "plain". Other work is summed by the hour in "tagged", and by the day
    and its metadata in "by". Format 1 kept one sum for each conversation, which is in "undated".
    """
    return f"usage/{series}/"


# Index rows hold `true`. The last part of the key is the id that they point to.


def live(owner: str) -> str:
    """The prefix of an owner's unfinished tasks and, for a task, of the busy conversations that it owns."""
    return f"{LIVE}{owner}/"


def millisecond(when: float) -> str:
    """A time as one part of a key."""
    return ordinal(max(0, int(when * 1000)))


def timer(when: float) -> str:
    """The prefix of the tasks whose deadline falls in the millisecond of `when`."""
    return f"{TIMERS}{millisecond(when)}/"


def ended(group: Literal["run", "task"], status: str, facet: str) -> str:
    """The prefix of ended work, by the millisecond of its end.

    The facet is `all/`, a `reason`, a `tagged`, or `untagged/` for work whose metadata is not indexed.
    """
    return f"{ENDED}{group}/{status}/{facet}"


def reason(code: str) -> str:
    return f"reason={segment(code)}/"


def sleepers(signal: str) -> str:
    return f"signal/{segment(signal)}/"


def children(parent: str) -> str:
    """The prefix of the conversations that a conversation's tasks created."""
    return f"child/{parent}/"


def forks(source: str) -> str:
    """The prefix of the conversations that were forked at one of `source`'s own entries."""
    return f"fork/{source}/"


def holds(holder: str) -> str:
    """The prefix of the blobs that an entry, a queued submission or a task needs."""
    return f"hold/{holder}/"


def tagged(field: str, value: Json) -> str:
    """The prefix of the conversations whose metadata has this field and value."""
    return f"tag/{segment(field)}/{segment(json.dumps(value, sort_keys=True))}/"


def by_activity(*tag: Json) -> str:
    """The prefix of the conversations that are no subagents: all of them, or those with a metadata field and value."""
    return f"active/{tagged(*tag)}" if tag else "active/all/"
