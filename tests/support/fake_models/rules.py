"""What real servers refuse. A rule that only some apply goes by the model's name, as it would behind a gateway."""

import hashlib
import itertools
import json
import re

STALE_THINKING = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_THINKING = ("thinking", "redacted_thinking")


class Refused(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refused(message)


def signature(*signed, before=None):
    """Signs values, or with `before` the part of an Anthropic request that precedes that message."""
    if before is not None:
        [body] = signed
        signed = _unmarked([body.get("system"), body.get("tools"), body["messages"][:before]])
    return hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()[:16]


def _unmarked(value):
    if isinstance(value, dict):
        return {key: _unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [_unmarked(item) for item in value] if isinstance(value, list) else value


def check(request):
    try:
        json.dumps(request.body, ensure_ascii=False, allow_nan=False).encode()
        require(request.body.get("tools") != [], "tools must not be empty")
        for tool in request.body.get("tools", ()):
            if tool.get("type", "function") == "function":
                _schema(tool.get("input_schema") or tool.get("function", tool)["parameters"])
        {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[request.protocol](
            request.body, request.headers
        )
    except (ValueError, LookupError, TypeError, AttributeError) as malformed:
        raise Refused(f"malformed request: {malformed!r}") from malformed


def _schema(schema):
    require(schema.get("type") == "object" and "properties" in schema, "a schema must be an object with properties")
    require(not schema.keys() & {"oneOf", "allOf", "anyOf"}, "no oneOf, allOf, or anyOf at the top level")


def _call(seen, call_id, id_pattern, name, arguments):
    require(re.fullmatch(id_pattern, call_id), f"invalid call id {call_id!r}")
    require(call_id not in seen, f"call id {call_id!r} is not unique")
    require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"invalid tool name {name!r}")
    require(isinstance(arguments, dict), "arguments must be a JSON object")
    seen.add(call_id)


def _parts(content):
    require(content, "content must not be empty")
    for part in [{"text": content}] if isinstance(content, str) else content:
        if "text" in part:
            require(part["text"].strip(), "text must not be blank")
        elif part["type"] in ("image", "image_url", "input_image"):
            picture = part["source"]["media_type"] if "source" in part else json.dumps(part["image_url"])
            require(any(kind in picture for kind in _IMAGE_TYPES), "unsupported picture format")
        elif part["type"] == "document":
            require(part["source"]["media_type"] == "application/pdf", "a document in base64 must be a PDF")


def _chat(body, headers):
    model, messages = body["model"], body["messages"]
    mistral = "mistral" in model
    if model.startswith("gpt-5"):
        require("max_tokens" not in body, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    require(messages[-1]["role"] != "assistant", "the last message must not be the assistant's")
    seen, open_calls, previous = set(), [], None
    for position, message in enumerate(messages):
        role = message["role"]
        require(role in ("system", "user", "assistant", "tool"), f"unknown role {role}")
        require(role != "system" or position == 0 or model.startswith("gpt"), "System message must be at the beginning")
        require(role == "tool" or not open_calls, "each tool call must be followed by its tool message")
        require(role == "tool" or role != previous, "conversation roles must alternate")
        require(not (mistral and (previous, role) == ("tool", "user")), "Unexpected role 'user' after role 'tool'")
        if role == "tool":
            require(open_calls and message["tool_call_id"] == open_calls.pop(0), "a tool message answers no call")
            require(model.startswith("anthropic/") or isinstance(message["content"], str), "a result must be text")
        if role == "assistant":
            calls = message.get("tool_calls")
            require(isinstance(message["content"], str), "assistant content must be a string")
            require(calls != [] and (calls or message["content"].strip()), "an assistant message must not be empty")
            require(len(calls or ()) <= 128, "Invalid 'tool_calls': array too long.")
            for call in calls or ():
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                _call(seen, call["id"], "[A-Za-z0-9]{9}" if mistral else ".{1,40}", name, arguments)
                open_calls.append(call["id"])
            if calls and model.startswith("deepseek"):
                require("reasoning_content" in message, "The `reasoning_content` must be passed back to the API.")
            if calls and model.startswith("gemini"):
                signed = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
                require(signed, "Function call is missing a thought_signature")
                require(signed in (signature(model), "skip_thought_signature_validator"), "Corrupted thought signature")
            else:
                require(not any("extra_content" in call for call in calls or ()), "extra_content is not permitted")
        else:
            _parts(message["content"])
        previous = role
    require(not open_calls, "each tool call must be followed by its tool message")


def _responses(body, headers):
    items = body["input"]
    require(body.get("store") or not body.get("background"), "Background mode requires store to be true.")
    require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens must be at least 16")
    require(items[-1].get("role") != "assistant", "the last message must not be the assistant's")
    ids = [item["id"] for item in items if "id" in item]
    require(len(ids) == len(set(ids)), "Duplicate item found")
    seen, open_calls = set(), []
    for item, following in itertools.zip_longest(items, items[1:], fillvalue={}):
        kind, serial = item.get("type", "message"), item.get("id", "_").split("_")[1]
        if kind in ("web_search_call", "compaction", "additional_tools"):
            continue
        if kind == "reasoning":
            require(item.get("encrypted_content") == signature(body["model"]), "The encrypted content is not valid.")
            require(isinstance(item["summary"], list), "summary is required")
            paired = following.get("id", "_").split("_")[1] == serial
            require(paired, "Item of type 'reasoning' was provided without its required following item.")
            continue
        require(not serial or f"rs_{serial}" in ids, "Item was provided without its required 'reasoning' item.")
        if kind == "function_call":
            _call(seen, item["call_id"], r"[\w-]{1,64}", item["name"], json.loads(item["arguments"]))
            open_calls.append(item["call_id"])
        elif kind == "function_call_output":
            require(open_calls and item["call_id"] == open_calls.pop(0), "No tool call found for function call output")
            _parts(item["output"])
        else:
            require(item["role"] == "assistant" or not open_calls, "No tool output found for function call")
            allowed = ["output_text"] if item["role"] == "assistant" else ["input_text", "input_image", "input_file"]
            require(all(part["type"] in allowed for part in item["content"]), "wrong type of content for the role")
            if "phase" not in item:
                _parts(item["content"])
    require(not open_calls, "No tool output found for function call")


def _anthropic(body, headers):
    require(headers.get("anthropic-version"), "anthropic-version is required")
    _anthropic_settings(body, headers)
    messages = body["messages"]
    roles = [message["role"] for message in messages]
    paused = messages[-1]["content"][-1]["type"] in ("server_tool_use", "compaction")
    require(
        roles[0] == "user" and (roles[-1] != "assistant" or paused), "The user must begin and end the conversation."
    )
    sent = [block for message in messages for block in message["content"]]
    served = {block["id"] for block in sent[:-1] if block["type"] == "server_tool_use"}
    results = {block["tool_use_id"] for block in sent if block["type"].endswith("_tool_result")}
    if len(messages) > 1 and all(block["type"] == "tool_result" for block in messages[-1]["content"]):
        # The server's own calls may wait for ours.
        results |= {block["id"] for block in messages[-2]["content"] if block["type"] == "server_tool_use"}
    require(served == results, "a server tool's use and its result must come together")
    if any(block["type"] in ("tool_addition", "tool_removal") for block in sent):
        require("inline-tools-2026-09-15" in headers.get("anthropic-beta", ""), "this block needs a beta header")
    require(json.dumps(body).count('"cache_control"') <= 4, "at most 4 blocks may have cache_control")
    if "system" in body:
        _parts(body["system"])
    seen, open_calls = set(), []
    for position, message in enumerate(messages):
        blocks = message["content"]
        require(blocks, "a message must not be empty")
        if message["role"] == "system":
            require("opus-5" in body["model"], "role 'system' is not supported on this model")
            require(
                roles[position - 1 : position + 2 : 2] in (["user"], ["user", "assistant"]), "misplaced system turn"
            )
        answered = [block.get("tool_use_id") for block in blocks[: len(open_calls)]]
        require(answered == open_calls, "tool_use ids were found without tool_result blocks immediately after")
        require(sum(block["type"] == "tool_result" for block in blocks) == len(open_calls), "unexpected tool_result")
        require(blocks[-1]["type"] not in _THINKING, "the final block of a message cannot be thinking")
        open_calls = []
        for block in blocks:
            if block["type"] == "tool_use":
                _call(seen, block["id"], r"[A-Za-z0-9_-]{1,64}", block["name"], block["input"])
                open_calls.append(block["id"])
            elif block["type"] == "tool_result":
                _parts(block["content"])
                text_only = all(part["type"] == "text" for part in block["content"])
                require(text_only or not block.get("is_error"), "an error result may hold only text")
            elif block["type"] == "thinking":
                _signed(block, body, position)
            elif block["type"] != "redacted_thinking":
                _parts([block])
    require(not open_calls, "tool_use ids were found without tool_result blocks immediately after")


def _signed(block, body, position):
    own, _, prefix = block["signature"].partition(".")
    require(own == signature(body["model"], block["thinking"]), "Invalid `signature` in `thinking` block")
    drops = body.get("thinking", {}).get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block"
    if body["model"].endswith("5-5") and not drops:
        require(prefix == signature(body, before=position), STALE_THINKING)


def _anthropic_settings(body, headers):
    thinking, old = body.get("thinking", {}), "4-5" in body["model"]
    require(body["max_tokens"] > 0, "max_tokens is required")
    require(thinking.get("type") != ("adaptive" if old else "enabled"), "this model has no such thinking type")
    require("temperature" not in body or (old and not thinking), "temperature is not supported here")
    if "block_binding" in thinking:
        beta = "thinking-binding-controls-2026-08-01" in headers.get("anthropic-beta", "").split(",")
        require(beta and thinking["type"] == "adaptive", "block_binding: Extra inputs are not permitted")
    if thinking.get("type") == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "budget_tokens is out of range")
        turn = []
        for message in body["messages"]:
            if message["role"] == "assistant":
                turn.append(message)
            elif message["content"][0]["type"] != "tool_result":
                turn = []
        require(not turn or turn[0]["content"][0]["type"] in _THINKING, "The turn must start with a thinking block.")
