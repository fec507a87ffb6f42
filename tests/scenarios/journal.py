"""What a scenario remembers outside the store: counts, logs and the ids behind names."""

import json
import os
from collections import Counter


class Journal:
    """Each fact is one appended line, so a kill loses none."""

    def __init__(self, path):
        self.next_step = 0
        self.changes = {}
        """Those of the last crash, which hold for this process."""
        self.conversations = {}
        self.labels = {}
        """For each label: its kind and an id, or "fixed" and an outcome that cannot change."""
        self.starts = Counter()
        self.looks = []
        self.aborts = []
        self.saw = {}
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for line in path.read_text().splitlines():
            self._apply(*json.loads(line))

    def write(self, *fact):
        os.write(self._file, json.dumps(fact).encode() + b"\n")
        self._apply(*fact)

    def _apply(self, kind, *values):
        match kind, *values:
            case "crash", next_step, changes:
                self.next_step, self.changes = next_step, changes
            case "conversation", name, conversation_id:
                self.conversations[name] = conversation_id
            case "label", label, *target:
                self.labels[label] = target
            case "start", what:
                self.starts[what] += 1
            case "look", *outcome:
                self.looks.append(outcome)
            case "abort", name:
                self.aborts.append(name)
            case "saw", key, rows:
                self.saw[key] = rows
            case _:
                raise ValueError(f"The journal cannot hold {kind} {values}.")
