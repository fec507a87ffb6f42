"""Reads a stream of OpenAI's Responses protocol, or the state of a background job."""

from typing import Final

from ...actors import Call, Deferred, Emit, Json, ModelError, Response
from ...storage import clean_text
from .failures import Rejection
from .reader import Reader, argument_text, name_in, openai_usage, spliced, stop_for

_FINAL_EVENTS: Final = ("response.completed", "response.incomplete", "response.failed")


class Acknowledgement(Reader):
    def feed(self, event: Json) -> None:
        self.complete = self.ended = True

    def reply(self) -> Response:
        return Response()


class ResponsesReader(Reader):
    def __init__(self, emit: Emit, poll_interval: float) -> None:
        super().__init__(emit)
        self._poll_interval = poll_interval
        self._done_items: list[Json] = []
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._final: Json = {}
        self.failed = False

    def feed(self, event: Json) -> None:
        kind = event.get("type") or ""
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._text.append(self.show("text", event.get("delta")))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self._thinking.append(self.show("thinking", event.get("delta")))
        elif kind == "response.reasoning_summary_part.added" and self._thinking:
            self._thinking.append(self.show("thinking", "\n\n"))
        elif kind == "response.output_item.done":
            self.advance()
            self._done_items.append(event["item"])
        elif kind == "response.created" and self.progress:
            raise spliced()
        elif kind == "error":
            raise Rejection(event)
        elif kind in _FINAL_EVENTS or event.get("object") == "response":
            self._final = {"status": kind.removeprefix("response.")} | event.get("response", event)
            if self._final.get("error") or self._final["status"] == "failed":
                self.failed = True
                raise Rejection({"error": self._final.get("error") or "The response failed."})
            self.complete = self.ended = True
        elif kind == "response.function_call_arguments.delta" and event.get("delta"):
            self.advance(len(event["delta"]))
        elif event.get("delta") or kind.endswith((".added", ".done")):
            self.advance()

    def reply(self) -> Response | Deferred:
        status = self._final["status"]
        if status in ("queued", "in_progress"):
            return Deferred({"response_id": self._final["id"]}, self._poll_interval)
        if status == "cancelled":
            raise ModelError("The response was cancelled on the server.")
        texts, thoughts, calls, keep = [], [], [], False
        parts: list[Json] = []
        for item in self._output():
            kept = {key: item[key] for key in ("type", "id", "phase", "namespace", "caller") if item.get(key)}
            if item.get("type") == "message":
                pieces = item.get("content") or ()
                written = [clean_text(piece.get("text") or piece.get("refusal") or "") for piece in pieces]
                texts.append("".join(written))
                self.refused = self.refused or any(piece.get("refusal") for piece in pieces)
                if any(piece.get("annotations") for piece in pieces):
                    notes = (piece.get("annotations") or [] for piece in pieces)
                    kept["annotated"] = [[len(text), each] for text, each in zip(written, notes, strict=True)]
                parts.append(kept | {"length": len(texts[-1])})
                keep = keep or "annotated" in kept or ("phase" in kept and not texts[-1])
            elif item.get("type") == "function_call":
                calls.append(Call(item.get("name") or "", argument_text(item.get("arguments"))))
                parts.append(kept)
            elif item.get("type") == "reasoning":
                thoughts += [piece.get("text") or "" for piece in item.get("summary") or item.get("content") or ()]
                # With neither, the item is only a reference to something that the server did not keep.
                if carried := {key: item[key] for key in ("encrypted_content", "content") if item.get(key)}:
                    parts.append(kept | carried | {"summary": item.get("summary") or []})
            elif "type" in kept:
                parts.append({key: value for key, value in item.items() if key != "created_by"})  # Refused as input.
                keep = self.looped = True
        stop = stop_for((self._final.get("incomplete_details") or {}).get("reason") or "")
        if stop == "end" and "incomplete" in (status, *(item.get("status") for item in self._output())):
            stop = "length"
        searches = sum(each.get("type") == "web_search_call" and _is_search(each) for each in parts)
        reply = Response(
            text="".join(texts or self._text),
            thinking="\n\n".join(thoughts) or "".join(self._thinking),
            calls=calls,
            usage=openai_usage(self._final.get("usage")),
            native={"parts": parts} | ({"searches": searches} if searches else {}),
            keep=keep and bool(texts or not self._text),
            model=name_in(self._final, "model"),
            id=name_in(self._final, "id"),
        )
        return self.finished(reply, stop_for(status) if stop == "end" else stop)

    def _output(self) -> list[Json]:
        """Azure gives encrypted reasoning only in the last event, and some gateways give items only before it."""
        streamed = {item.get("id"): item for item in self._done_items if item.get("type") == "reasoning"}
        return [
            streamed.get(item.get("id"), item)
            if item.get("type") == "reasoning" and not item.get("encrypted_content")
            else item
            for item in self._final.get("output") or self._done_items
        ]


def _is_search(call: Json) -> bool:
    """Opening a page, or finding text in it, has no fee."""
    return name_in(call.get("action") or {}, "type") in (None, "search")
