"""Tools for files and commands, which act in the conversation's environment."""

from ...actors import Extension
from .tools import bash, edit, grep, read, write

__all__ = ["Coding"]


class Coding(Extension):
    """`read`, `write`, `edit` and `bash`, named "coding". With `read_only`, `read` and `grep`, named "reading"."""

    def __init__(self, *, read_only: bool = False) -> None:
        if read_only:
            super().__init__("reading", tools=[read, grep])
        else:
            super().__init__("coding", tools=[read, write, edit, bash])
