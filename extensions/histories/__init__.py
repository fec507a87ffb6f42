"""Histories in OpenAI's and Anthropic's message formats."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...actors import InvalidInput, Json, Message
from .reading import documents_in, read_messages
from .writing import as_anthropic, as_openai


@dataclass(frozen=True, slots=True)
class History:
    """Messages for `Conversation.import_messages`, or from `Conversation.messages`."""

    messages: Sequence[Message]
    system: str | None = None
    """The system prompt. A conversation takes that from its agent, so pass it as `instructions` if you want it."""

    @classmethod
    def parse(cls, data: Json) -> Self:
        """From a list of messages, or a request's body, in the format of either. An error names the message."""
        return cls(*read_messages(data))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """From a file that holds the same as JSON, or a message on each line."""
        try:
            documents = documents_in(Path(path).read_text("utf-8-sig"))
            if len(documents) > 1:
                return cls(*read_messages(list(documents.values()), [f"Line {each}" for each in documents]))
            return cls.parse(*documents.values())
        except UnicodeDecodeError:
            raise InvalidInput(f"{path} is not in UTF-8. Save it so.") from None
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {error}") from None

    def to_openai(self) -> dict[str, Json]:
        """The `messages` of a Chat Completions request."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return {"messages": system + as_openai(self.messages)}

    def to_anthropic(self) -> dict[str, Json]:
        """The `system` and `messages` of a Messages request."""
        return ({"system": self.system} if self.system else {}) | {"messages": as_anthropic(self.messages)}
