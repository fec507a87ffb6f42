"""A program's output, as a person would see it in a terminal."""

import re
from typing import Final

_ROWS: Final = 100
_COLUMNS: Final = 16_384
_CONTROL: Final = re.compile(
    r"\x1b\[(?P<numbers>[0-?]{0,99})[ -/]?(?P<command>[@-~])|\x1b\][^\x07\x1b\n]{0,4000}(?:\x07|\x1b\\)"
    r"|\x1b[ -/]?[0-~]|[\r\b]"
)
_BEGUN: Final = re.compile(r"\x1b(?:\[[0-?]{0,99}[ -/]?|\][^\x07\x1b\n]{0,4000}\x1b?|[ -/])?\Z")


class Screen:
    """Drops colours from output, and keeps only the last state of lines that are redrawn, such as progress bars."""

    def __init__(self) -> None:
        self._rows = [""]
        self._row = self._column = 0
        self._begun = ""
        """The start of an escape sequence whose end has not come yet."""

    def write(self, output: str) -> str:
        """Takes the next piece of output, and gives the text that has scrolled off, which can no longer change."""
        output, self._begun = self._begun + output, ""
        if "\x1b" in output and (begun := _BEGUN.search(output)):
            output, self._begun = output[: begun.start()], begun[0]
        gone, at = [], 0
        if any(control in output for control in "\x1b\r\b"):
            for control in _CONTROL.finditer(output := output.replace("\r\n", "\n")):
                gone.append(self._type(output[at : control.start()]))
                self._obey(control["command"] or control[0], control["numbers"] or "")
                at = control.end()
        return "".join(gone) + self._type(output[at:])

    @property
    def text(self) -> str:
        """What is on the screen now."""
        return "\n".join(self._rows)

    def _type(self, text: str) -> str:
        rows = self._rows
        while text:
            line, newline, text = text.partition("\n")
            if line:
                old, start = rows[self._row], self._column
                self._column += len(line)
                rows[self._row] = old[:start].ljust(start) + line + old[self._column :]
            if newline and self._row == len(rows) - 1:
                # Below the last row there is nothing to write over, so any number of lines take one step.
                rows += text.rsplit("\n", _ROWS + 1)
                self._row, self._column, text = len(rows) - 1, len(rows[-1]), ""
            elif newline:
                self._row, self._column = self._row + 1, 0
        overlong = self._row == len(rows) - 1 and self._column > _COLUMNS
        count = self._row if overlong else max(0, len(rows) - _ROWS)
        gone = "".join(row + "\n" for row in rows[:count])
        del rows[:count]
        self._row -= count
        if overlong:
            gone, rows[0], self._column = gone + rows[0], "", 0
        return gone

    def _obey(self, command: str, numbers: str) -> None:
        number, rows = int(numbers) if numbers.isdigit() else 0, self._rows
        steps = min(max(number, 1), _COLUMNS)
        if command in ("\r", "E", "F", "G"):
            self._column = steps - 1 if command == "G" else 0
        match command:
            case "A" | "F":
                self._row = max(0, self._row - steps)
            case "B" | "E":
                self._row = min(len(rows) - 1, self._row + steps)
            case "C":
                self._column = min(self._column + steps, _COLUMNS)
            case "D" | "\b":
                self._column = max(0, self._column - steps)
            case "K":
                row = rows[self._row]
                rows[self._row] = row[: self._column] if number == 0 else "" if number == 2 else row
            case "J" if number == 0:  # Clearing the whole screen is not obeyed: a person saw what stood there.
                rows[self._row :] = [rows[self._row][: self._column]]
