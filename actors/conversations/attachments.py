"""The images and files of inputs and of tools' results."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from ...storage import Json
from ..definitions.model import File, Image
from ..errors import InvalidInput

_MEDIA_TYPE: Final = re.compile(r"[a-z]{1,20}/[a-z0-9.+_-]{1,127}")
_LONGEST_NAME: Final = 1000


def attachments_data(attachments: Iterable[Image | File]) -> dict[str, list[Json]]:
    """The `images` and `files` of an entry's data, where it has any. A `File` that holds an image counts as one."""
    data: dict[str, list[Json]] = {}
    for each in attachments:
        _check(each)
        item = {"media_type": each.media_type, "data": base64.b64encode(each.data).decode()}
        if isinstance(each, File) and each.name:
            item["name"] = each.name
        data.setdefault("images" if each.media_type.startswith("image/") else "files", []).append(item)
    return data


def _check(given: Image | File) -> None:
    if not (isinstance(given, Image | File) and isinstance(given.data, bytes) and given.data):
        raise InvalidInput('Give the bytes of the file, as in Image(data, "image/png") or File(data, "text/csv").')
    known = isinstance(given.media_type, str) and _MEDIA_TYPE.fullmatch(given.media_type)
    if isinstance(given, Image):
        if not (known and given.media_type.startswith("image/")):
            raise InvalidInput(f'An image\'s media type is written as in "image/jpeg", not {given.media_type!r:.80}.')
    elif not known:
        raise InvalidInput(f'A media type is written as in "application/pdf", not {given.media_type!r:.80}.')
    elif not isinstance(given.name, str | None) or len(given.name or "") > _LONGEST_NAME:
        raise InvalidInput(f"A file's name is a string of up to {_LONGEST_NAME:,} characters, not {given.name!r:.80}.")


def images_in(data: Mapping[str, Json]) -> Sequence[Image]:
    return tuple(Image(base64.b64decode(each["data"]), each["media_type"]) for each in data.get("images", ()))


def files_in(data: Mapping[str, Json]) -> Sequence[File]:
    return tuple(
        File(base64.b64decode(each["data"]), each["media_type"], name=each.get("name"))
        for each in data.get("files", ())
    )
