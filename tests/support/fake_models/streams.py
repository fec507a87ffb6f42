"""Writes one reply in each protocol."""

import json
from dataclasses import dataclass

from .rules import signature


@dataclass
class Reply:
    text: str | list = ""
    """A list is streamed piece by piece."""
    calls: list | tuple = ()
    """(name, arguments) pairs. Arguments given as text are sent as they are."""
    thinking: str = ""
    call_id: str | None = None
    """The id of every call, in place of unique ones."""
    truncated: bool = False
    pace: float = 0
    """Seconds to wait after each piece of text."""
    stall: bool = False
    """After the first piece of text, send only keep-alives."""

    @property
    def pieces(self):
        return list(filter(None, [self.text] if isinstance(self.text, str) else self.text))

    def wire_calls(self, serial):
        for position, (name, arguments) in enumerate(self.calls):
            call_id = f"call.{serial}.{position}" if self.call_id is None else self.call_id
            yield call_id, name, arguments if isinstance(arguments, str) else json.dumps(arguments)


def sse(*events):
    return "".join(
        (f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else "")
        + f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
        for event in events
    )


KEEP_ALIVES = {
    "chat": ": processing\n\n" + sse({"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
    "responses": sse({"type": "keepalive"}, {"type": "response.in_progress", "response": {}}),
    "anthropic": sse({"type": "ping"}),
}


def _input_tokens(body):
    return len(json.dumps(body)) // 4


def chat(reply, body, serial):
    def chunk(finish=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if reply.thinking:
        yield chunk(reasoning_content=reply.thinking)
    for piece in reply.pieces:
        yield from (chunk(content=piece), None)
    for index, (call_id, name, arguments) in enumerate(reply.wire_calls(serial)):
        call = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments[:3]}}
        if index == 0 and body["model"].startswith("gemini"):
            call["extra_content"] = {"google": {"thought_signature": signature(body["model"])}}
        yield chunk(tool_calls=[call])
        yield chunk(tool_calls=[{"index": index, "function": {"arguments": arguments[3:]}}])
    yield chunk("length" if reply.truncated else "tool_calls" if reply.calls else "stop")
    if body.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": {"prompt_tokens": _input_tokens(body), "completion_tokens": 10}}
    yield "[DONE]"


def response_object(reply, body, serial):
    output = []
    if reply.thinking:
        sealed = signature(body["model"]) if "reasoning.encrypted_content" in body.get("include", ()) else None
        summary = [{"type": "summary_text", "text": reply.thinking}]
        output.append({"type": "reasoning", "id": f"rs_{serial}", "summary": summary, "encrypted_content": sealed})
    if reply.pieces:
        content = [{"type": "output_text", "text": "".join(reply.pieces)}]
        phase = "commentary" if reply.calls else "final_answer"
        output.append(
            {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": content, "phase": phase}
        )
    for position, (call_id, name, arguments) in enumerate(reply.wire_calls(serial)):
        call = {"call_id": call_id, "name": name, "arguments": arguments}
        output.append({"type": "function_call", "id": f"fc_{serial}_{position}", **call})
    return {
        "id": f"resp_{serial}",
        "object": "response",
        "status": "incomplete" if reply.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "error": None,
        "output": output,
        "usage": {"input_tokens": _input_tokens(body), "output_tokens": 10},
    }


def responses(reply, body, serial):
    final = response_object(reply, body, serial)
    yield {"type": "response.created", "response": {"id": final["id"], "status": "in_progress"}}
    for item in final["output"]:
        if item["type"] == "reasoning":
            yield {"type": "response.reasoning_summary_text.delta", "delta": reply.thinking}
        elif item["type"] == "message":
            for piece in reply.pieces:
                yield from ({"type": "response.output_text.delta", "delta": piece}, None)
        yield {"type": "response.output_item.done", "item": item}
    yield {"type": f"response.{final['status']}", "response": final}


def anthropic_blocks(*blocks, stop="end_turn", usage=None):
    """A stream of the given content blocks. Each is a block, or a list of a block and its deltas."""
    events = [{"type": "message_start", "message": {"id": "msg_1", "model": "asked", "content": [], "usage": {}}}]
    for index, each in enumerate(blocks):
        block, *deltas = each if isinstance(each, list) else [each]
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = usage or {"input_tokens": 20, "output_tokens": 10}
    return sse(
        *events, {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}
    )


def anthropic(reply, body, serial):
    blocks = []
    if reply.thinking:
        signed = signature(body["model"], reply.thinking) + "." + signature(body, before=len(body["messages"]))
        deltas = [
            {"type": "thinking_delta", "thinking": reply.thinking},
            {"type": "signature_delta", "signature": signed},
        ]
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    # Like the real server, it emits an empty text block that it would refuse as input.
    blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in reply.pieces]))
    for call_id, name, arguments in reply.wire_calls(serial):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in (arguments[:3], arguments[3:])]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))

    yield {"type": "message_start", "message": {"usage": {"input_tokens": _input_tokens(body), "output_tokens": 1}}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            if block["type"] == "text":
                yield None
        yield {"type": "content_block_stop", "index": index}
    stop = "max_tokens" if reply.truncated else "tool_use" if reply.calls else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}
