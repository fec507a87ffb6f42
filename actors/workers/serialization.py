"""How values are sent between a host and the runner of one call.

Data and code are copied by cloudpickle. The context, handles and streams stay with the host, and the runner gets
proxies. Definitions that came from the host go back as references: a copy of a class would overwrite the original.
"""

import dataclasses
import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from types import AsyncGeneratorType
from typing import Any, Final

import cloudpickle

from ..api.actors import ActorHandle
from ..api.contexts import Context
from ..api.conversation import Conversation
from ..api.handles import Submission, TaskHandle
from ..definitions.actors import is_handler
from ..definitions.documents import Document
from ..definitions.extension import Tool
from ..definitions.tasks import Task
from ..definitions.transitions import KEEP
from ..errors import describe
from ..views.watch import Watch
from .link import MAX_FRAME

STREAMS: Final = (Watch, AsyncGeneratorType)
_HANDLES: Final = (Conversation, Submission, TaskHandle, ActorHandle)
_STAYING: Final = (Context, *_HANDLES, *STREAMS)
_DEFINITIONS: Final = (Document, Task, Tool)
_SENTINELS: Final[Mapping[int, object]] = {0: KEEP}
"""Both sides have their own, which a copy would not be."""


class HostSerializer:
    def __init__(self) -> None:
        self.originals: dict[int, Any] = dict(_SENTINELS)
        self._numbers = {id(each): number for number, each in _SENTINELS.items()}
        self._handles: dict[object, object] = {}

    def dumps(self, value: object) -> bytes:
        copied: dict[int, object] = {}

        def refer(each: object) -> object:
            if not isinstance(each, _STAYING):
                return id(each) if id(each) in self.originals else self._numbers.get(id(each))
            if isinstance(each, _HANDLES):  # Equal handles get the same proxy.
                each = self._handles.setdefault(each, each)
            self.originals[id(each)] = each
            return id(each), type(each)

        def note(each: object, by_value: bool) -> None:
            if isinstance(each, _DEFINITIONS) or (by_value and (isinstance(each, type) or is_handler(each))):
                copied[id(each)] = each

        pickler = _Pickler(refer, note)
        pickler.dump(value)
        pickler.dump(dict(copied))
        data = pickler.written()
        self.originals |= copied
        return data

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self.originals.__getitem__).load()


class RunnerSerializer:
    def __init__(self, make_proxy: Callable[[int, type], object]) -> None:
        self._make_proxy = make_proxy
        self._known = dict(_SENTINELS)
        self._numbers = {id(each): number for number, each in _SENTINELS.items()}

    def dumps(self, value: object) -> bytes:
        pickler = _Pickler(lambda each: self._numbers.get(id(each)), lambda each, by_value: None)
        pickler.dump(value)
        return pickler.written()

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(data, self._find)
        value = unpickler.load()
        for number, copy in unpickler.load().items():
            self._learn(number, copy)
        return value

    def _find(self, reference: int | tuple[int, type]) -> object:
        if isinstance(reference, int):
            return self._known[reference]
        if reference[0] not in self._known:
            self._learn(reference[0], self._make_proxy(*reference))
        return self._known[reference[0]]

    def _learn(self, number: int, value: object) -> None:
        self._known[number], self._numbers[id(value)] = value, number


@dataclasses.dataclass(frozen=True, slots=True)
class Raised:
    """An exception on its way. One that pickle cannot carry arrives as another with the same name and message."""

    name: str
    description: str
    trace: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException, serializer: HostSerializer | RunnerSerializer) -> "Raised":
        try:
            pickled = serializer.dumps(error)
        except Exception:
            pickled = b""
        return cls(type(error).__name__, describe(error), "".join(traceback.format_exception(error)), pickled)

    def rebuilt(self, serializer: HostSerializer | RunnerSerializer) -> Exception:
        try:
            error = serializer.loads(self.pickled)
        except Exception:
            error = None
        if not isinstance(error, Exception) or describe(error) != self.description:
            error = type(self.name, (Exception,), {})(self.description.partition(": ")[2])
        error.add_note(f"In the other process:\n{self.trace}")
        return error  # type: ignore[no-any-return]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, refer: Callable[[object], object], note: Callable[[object, bool], None]) -> None:
        self._file, self._refer, self._note = io.BytesIO(), refer, note
        super().__init__(self._file)

    def persistent_id(self, each: object) -> object:
        return self._refer(each)

    def reducer_override(self, each: object) -> object:
        # Pickle names a cached function and never copies it, so one that cannot be imported is cached anew.
        if isinstance(each, functools._lru_cache_wrapper) and not _is_importable(each):
            return _cached, (each.__wrapped__, dict(each.cache_parameters()))
        if each is dataclasses.MISSING:  # A copy would count as the default of a dataclass's field.
            return getattr, (dataclasses, "MISSING")
        reduced = super().reducer_override(each)
        self._note(each, reduced is not NotImplemented)
        return reduced

    def written(self) -> bytes:
        if self._file.tell() > MAX_FRAME - 1024:
            raise ValueError(f"it takes {self._file.tell():,} bytes, and the limit is {MAX_FRAME // 2**20} MiB")
        return self._file.getvalue()


def _is_importable(function: Any) -> bool:
    module = sys.modules.get(function.__module__)
    if module is None or function.__module__ in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
        return False
    found: object = module
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, find: Callable[[Any], object]) -> None:
        self._find = find
        super().__init__(io.BytesIO(data))

    def persistent_load(self, reference: Any) -> object:
        return self._find(reference)
