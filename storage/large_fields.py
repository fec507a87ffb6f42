"""A task's large fields have rows of their own, since each child's start and end rewrites the task's row.

In memory, a record has all its fields. Only the code that stores and loads it sees the difference.
"""

from typing import Final

from . import keys
from .errors import StorageCorrupt
from .protocol import Batch, Reader
from .records import LARGE_BYTES, LargeValue, TaskRecord, decode, encode
from .values import EMPTY

_FIELDS: Final = ("input", "state", "wake", "result")


def set_apart(task: TaskRecord) -> Batch:
    """The rows to write for a task that has large fields, or had some. Notes in the record what they will hold."""
    rows: dict[str, bytes | None] = {}
    sizes, values = {}, {}
    for name in _FIELDS:
        key, value = keys.task_fields(task.id) + name, getattr(task, name)
        if task.is_stored_apart(name):
            sizes[name], values[name] = task.apart[name], value
        elif len(body := encode(LargeValue(value))) > LARGE_BYTES:
            rows[key], sizes[name], values[name] = body, len(body), value
        elif name in task.apart:
            rows[key] = None
    task.apart, task.values_apart = sizes or EMPTY, values or EMPTY
    return rows | {keys.task(task.id): encode(task)}


async def put_together(reader: Reader, task: TaskRecord) -> None:
    """Fills in the large fields of a record that was just decoded. Damage to one of them is damage to the task."""
    rows = {name: keys.task_fields(task.id) + name for name in task.apart}
    try:
        bodies = zip(rows, await reader.get(list(rows.values())), strict=True)
        task.values_apart = {name: decode(rows[name], body or b"").value for name, body in bodies}
    except StorageCorrupt as error:
        raise StorageCorrupt(str(error), keys.task(task.id)) from error
    for name, value in task.values_apart.items():
        setattr(task, name, value)
