"""All that today's code can store, read from the source."""

import re
from pathlib import Path

from repertory.storage import keys
from repertory.storage.records import RECORDS

_IN_MEMORY_ONLY = {"task": {"values_apart"}, "document": {"value"}}

FAMILIES = {
    *re.findall(r'"([a-z]+)/', Path(keys.__file__).read_text()),
    keys.CLOCK,
    keys.RECLAIM,
    keys.GUARDS,
    "importing",
}
STORED_FIELDS = {
    family: set(record.__annotations__) - _IN_MEMORY_ONLY.get(family, set()) for family, record in RECORDS.items()
}
