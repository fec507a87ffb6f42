"""Fits a message's images and files to what a model takes."""

import codecs
import json
import mimetypes
import re
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Final

from ...actors import File, Message, ModelError, Request
from .failures import Rejection

NO_IMAGES: Final = "no_images"
NO_FILES: Final = "no_files"

_IMAGE_TYPES: Final = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_TEXT_TYPES: Final = re.compile(r"text/.*|.*[/+-](json|jsonl|ndjson|xml|yaml|toml|sql|javascript|sh|csv)")
_BLAMES_IMAGE: Final = re.compile(r"image|multi-?modal", re.IGNORECASE)
_BLAMES_FILE: Final = re.compile(r"file|pdf|document|audio|multi-?modal|content(\[\])?.(type|blocks)", re.IGNORECASE)
_TOO_MANY: Final = re.compile(
    r"many.image|too many|number of images|image count|(\d|\bone|single|multiple) (\w+ )?image|images? per\b",
    re.IGNORECASE,
)


def with_readable_attachments(message: Message, file_types: re.Pattern[str], cuts: Set[str]) -> Message:
    """Text files join the message's text, which every model reads. What cannot be sent leaves a note."""
    images = [] if NO_IMAGES in cuts else [image for image in message.images if image.media_type in _IMAGE_TYPES]
    texts = ["[An image is left out here: this model cannot read it.]"] * (len(message.images) - len(images))
    files = []
    for file in message.files:
        if _TEXT_TYPES.fullmatch(file.media_type):
            texts.append(f"<file name={json.dumps(file_name(file), ensure_ascii=False)}>\n{_decoded(file)}\n</file>")
        elif NO_FILES not in cuts and file_types.fullmatch(file.media_type):
            files.append(file)
        else:
            texts.append(f"[The file {file_name(file)} is left out here: this model cannot read it.]")
    return replace(message, images=images, files=files, text="\n".join(filter(None, [message.text, *texts])))


def require_readable(request: Request, file_types: re.Pattern[str]) -> None:
    """An answer that passed over the very file that it was asked about would mislead."""
    for file in new_files(request):
        if not file_types.fullmatch(file.media_type):
            raise ModelError(
                f"The model {request.model} cannot take the file {file_name(file)} ({file.media_type}). Send it in "
                "another form, or configure a model that reads it and call retry()."
            )


def new_files(request: Request) -> list[File]:
    """Those of the input that is to be answered, other than text."""
    asked = [each for each in request.messages[-1:] if each.role == "user"]
    return [file for each in asked for file in each.files if not _TEXT_TYPES.fullmatch(file.media_type)]


def blames_file(rejection: Rejection) -> bool:
    return not rejection.overflow and bool(_BLAMES_FILE.search(rejection.evidence))


def attachment_remedies(request: Request, rejection: Rejection) -> Iterator[str]:
    if rejection.overflow:
        return
    if blames_file(rejection) and sum(len(each.files) for each in request.messages) > len(new_files(request)):
        yield NO_FILES
    images = sum(len(each.images) for each in request.messages)
    # Of too many, the kernel leaves out the oldest.
    if images and _BLAMES_IMAGE.search(rejection.evidence) and not (images > 1 and _TOO_MANY.search(str(rejection))):
        yield NO_IMAGES


def file_name(file: File) -> str:
    return (file.name or "file" + (mimetypes.guess_extension(file.media_type) or ""))[:255]


def _decoded(file: File) -> str:
    if file.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return file.data.decode("utf-16", "replace")
    try:
        return file.data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return file.data.decode("cp1252", "replace")  # What spreadsheets export.
