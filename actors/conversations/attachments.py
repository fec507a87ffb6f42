"""The images and files of inputs and of tools' results.

They travel inline, in base64. A commit stores the large ones as blobs, and they are loaded only to be sent or shown.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Final

import pybase64

from ...storage import Entry, Json, keys
from ...storage.records import KINDS_WITH_ATTACHMENTS, attachments_in, by_reference, map_attachments
from ..definitions.model import File, Image
from ..errors import InvalidInput
from ..ledger.blobs import hold_blob, read_blob, release_blobs, store_blob
from ..ledger.draft import Draft
from ..ledger.ledger import Ledger

_MEDIA_TYPE: Final = re.compile(r"[a-z]{1,20}/[a-z0-9.+_-]{1,127}")
_LONGEST_NAME: Final = 1000


def attachments_data(attachments: Iterable[Image | File]) -> dict[str, list[Json]]:
    """The `images` and `files` of an entry's data, where it has any. A `File` that holds an image counts as one."""
    data: dict[str, list[Json]] = {}
    for each in attachments:
        _check(each)
        item = {"media_type": each.media_type, "data": pybase64.b64encode_as_string(each.data)}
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


def hold_attachments(tx: Draft, holder: str, data: Mapping[str, Json]) -> Mapping[str, Json]:
    """The data as its holder is to store it. Some of its attachments may be blobs already."""
    if not attachments_in(data):
        return data
    for blob_id in blobs_in(data):
        hold_blob(tx, holder, blob_id)
    return map_attachments(data, lambda item: by_reference(item, partial(store_blob, tx, holder)))


def release_attachments(tx: Draft, holder: str, data: Mapping[str, Json]) -> None:
    release_blobs(tx, [keys.holds(holder) + each for each in blobs_in(data)])


async def load_attachments(ledger: Ledger, data: Mapping[str, Json]) -> Mapping[str, Json]:
    """The data with all its attachments inline."""
    loaded = {each: await read_blob(ledger, each) for each in blobs_in(data)}
    return map_attachments(data, lambda item: {**item, "data": loaded[item["blob"]]} if "blob" in item else item)


def blobs_in(data: Mapping[str, Json]) -> list[str]:
    return list({item["blob"]: None for item in attachments_in(data) if "blob" in item})


def has_blobs(entry: Entry) -> bool:
    return entry.kind in KINDS_WITH_ATTACHMENTS and bool(attachments_in(entry.data) and blobs_in(entry.data))


def images_in(data: Mapping[str, Json]) -> Sequence[Image]:
    return tuple(map(_image, data.get("images", ())))


def files_in(data: Mapping[str, Json]) -> Sequence[File]:
    return tuple(map(_file, data.get("files", ())))


def _image(item: Mapping[str, Json]) -> Image:
    return Image(pybase64.b64decode(item["data"]), item["media_type"])


def _file(item: Mapping[str, Json]) -> File:
    return File(pybase64.b64decode(item["data"]), item["media_type"], name=item.get("name"))
