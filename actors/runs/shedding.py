"""Leaves out attachments after a refusal, oldest first, so that no stored image or file fails every later request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ..definitions.model import Message, ModelError

LEFT_OUT: Final = "[{} was left out here, since the model's provider refused a request that held it.]"

_NOT_ABOUT_CONTENT: Final = (401, 402, 403, 404, 429)


def may_shed(messages: Sequence[Message], error: ModelError) -> bool:
    """Whether the refused request might pass with fewer attachments."""
    return error.status not in _NOT_ABOUT_CONTENT and _sheddable(messages) > 0


def shed(messages: Sequence[Message], halvings: int) -> Sequence[Message]:
    """Each halving leaves out the older half of what is left."""
    surplus = (total := _sheddable(messages)) - (total >> halvings)
    lighter = []
    for message in messages:
        if surplus and (message.images or message.files):
            images = message.images[:surplus]
            files = message.files[: surplus - len(images)]
            surplus -= len(images) + len(files)
            names = [*["An image"] * len(images), *(f"The file {each.name or each.media_type}" for each in files)]
            text = "\n".join([message.text, *map(LEFT_OUT.format, names)]).lstrip()
            message = replace(
                message, text=text, images=message.images[len(images) :], files=message.files[len(files) :]
            )
        lighter.append(message)
    return lighter


def _sheddable(messages: Sequence[Message]) -> int:
    """All but the files of the input that is being answered, since an answer without them would mislead."""
    asked_about = sum(len(each.files) for each in messages[-1:] if each.role == "user")
    return sum(len(each.images) + len(each.files) for each in messages) - asked_about
