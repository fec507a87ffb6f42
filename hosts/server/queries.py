"""The filters of the history, as a query or a body gives them."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Final, Self

from fastapi import Request
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from ...actors import Harness, InvalidInput
from ...actors.hosting import MOST_AT_ONCE, Filter, Subject, now_of
from ..wire import LARGEST_PAGE, moment_in
from .bodies import Body, Items, RequestId

_OBJECT: Final = TypeAdapter(dict[str, Any])

Time = Annotated[str | None, Field(description="Seconds since the epoch, an ISO 8601 time, or an age such as 2h.")]
Metadata = Annotated[str | None, Field(description="A JSON object. Only those with these values.")]


def metadata_in(parameter: str) -> dict[str, Any]:
    try:
        return _OBJECT.validate_json(parameter)
    except ValidationError:
        raise InvalidInput('The parameter metadata is a JSON object, as in {"tenant": "acme"}.') from None


class _Query(BaseModel):
    def filters(self) -> dict[str, Any]:
        given = self.model_dump(exclude={"limit"}, exclude_none=True)
        if "metadata" in given:
            given["metadata"] = metadata_in(given["metadata"])
        return _with_times(given)


class Listing(_Query):
    after: str | None = None
    limit: int = Field(default=100, ge=1, le=LARGEST_PAGE)


class Runs(Listing):
    status: str | None = Field(default=None, description="running, waiting, blocked, live, done, failed or aborted.")
    reason: str | None = None
    since: Time = None
    until: Time = None
    metadata: Metadata = None
    conversation: str | None = None


class Tasks(Runs):
    kind: str | None = None


class Actors(Listing):
    actor: str | None = None
    status: str | None = Field(default=None, description="idle, busy or blocked.")


class DeadLetters(Listing):
    actor: str | None = None
    key: str | None = None
    handler: str | None = None
    reason: str | None = None
    since: Time = None
    until: Time = None
    metadata: Metadata = None


class Schedules(Listing):
    status: str | None = Field(default=None, description="active, paused or failed.")


class Usage(_Query):
    by: list[str] = Field(default=[], description="Any of hour, day, model and metadata.KEY.")
    since: Time = None
    until: Time = None
    metadata: Metadata = None


class Targets(Body):
    """What to act on: these `ids`, or all that match the `filter`."""

    ids: Items[str] | None = Field(default=None, max_length=MOST_AT_ONCE)
    filter: dict[str, Any] | None = Field(default=None, description="The filters of the listing. {} takes all.")
    dry_run: bool = Field(default=False, strict=True)
    request_id: RequestId = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.ids is None) == (self.filter is None):
            raise ValueError("give either ids or a filter")
        if None in (self.filter or {}).values():
            raise ValueError("a filter that is null would match everything, so leave it out if that is meant")
        return self


class Ring(Body):
    request_id: RequestId = None


def filter_of(harness: Harness[Any], subject: Subject, given: Mapping[str, Any]) -> Filter:
    return Filter.of(subject, now_of(harness), _with_times(given))


def _with_times(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: moment_in(value) if name in ("since", "until") and isinstance(value, str) else value
        for name, value in given.items()
    }


async def only_known_parameters(request: Request) -> None:
    """A filter that was ignored would pass the whole store off as its matches."""
    known: dict[str, Any] = {}
    for parameter in request.scope["route"].dependant.query_params:
        known |= getattr(parameter.field_info.annotation, "model_fields", {parameter.alias: None})
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known and not (name == "partition" and request.scope["route"].name == "inspect_store"):
            hint = " To filter tasks, use /v1/tasks/history." if request.url.path.endswith("/tasks") else ""
            raise InvalidInput(
                f"There is no parameter {name!r:.80}. This route takes {', '.join(known) or 'none'}.{hint}"
            )
        if count > 1 and name != "by":
            raise InvalidInput(f"The parameter {name} is given {count} times, and takes one value.")
