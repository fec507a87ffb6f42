"""Replies that real servers sent, served again over HTTP."""

import itertools
import json
import os
import random
from pathlib import Path

import pytest

from repertory.actors import ModelError
from support.fake_models import Raw, ask, parsed_calls

RECORDINGS = Path(os.environ.get("REPERTORY_RECORDINGS") or Path(__file__).parents[3] / "shared" / "recordings")
if not RECORDINGS.is_dir():
    pytest.skip("the recorded provider replies are not beside this checkout", allow_module_level=True)
EXPECTED = json.loads((RECORDINGS / "expected.json").read_text())


def cuttings(data, seed):
    yield [data]
    chance = random.Random(seed)
    for count in (3, 40, 400):
        cuts = [0, *sorted(chance.choices(range(len(data)), k=count)), len(data)]
        yield [data[start:end] for start, end in itertools.pairwise(cuts)]
    if len(data) < 1600:
        yield [bytes([byte]) for byte in data]


@pytest.mark.parametrize("name", EXPECTED)
async def test_a_recording_reads_as_expected_however_it_is_cut(server, name):
    expected, provider = EXPECTED[name], server.provider(name.partition("/")[0])
    for chunks in cuttings((RECORDINGS / name).read_bytes(), name):
        server.replies.append(Raw(chunks, expected["status"]))
        if "error" in expected:
            with pytest.raises(ModelError) as raised:
                await ask(provider)
            assert (raised.value.overflow, raised.value.retryable) == (expected["error"] == "context_overflow", False)
            continue
        shown = []
        response = await ask(provider, shown=shown)
        assert response.text == expected["text"] == "".join(text for kind, text in shown if kind == "text")
        assert parsed_calls(response) == [(call["name"], call["arguments"]) for call in expected["calls"]]
        assert response.usage.output_tokens == expected["output_tokens"]
        assert response.thinking or not any(kind == "thinking" for kind, _ in shown)
        assert not response.truncated
