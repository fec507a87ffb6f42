"""Prometheus metrics. No label holds a conversation's name or anything else that a caller chooses."""

from functools import partial
from typing import Any, Final

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ...actors import Entry, Event, Harness, RunEnded, RunStarted
from ...actors.hosting import now_of
from .streams import Streams
from .vitals import Vitals

_TOKEN_KINDS: Final = ("input", "output", "cache_read", "cache_write")
_VITALS: Final = {
    "failed_runs": "Runs that failed in the last 24 hours, and can still be retried.",
    "failed_tasks": "Tasks with no owner that failed in the last 24 hours, and have not been retried.",
    "blocked": "Tasks that wait for missing code, and conversations that damage has stopped.",
    "stalled": "Conversations with inputs queued behind a run that failed or was aborted.",
    "dead_letters": "Told messages whose handlers failed.",
    "approvals": "Calls that wait for a person.",
}


class Metrics:
    def __init__(self, streams: Streams) -> None:
        self.registry = CollectorRegistry()
        self.harnesses: list[Harness[Any]] = []
        ours: dict[str, Any] = {"namespace": "repertory", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        Gauge("watchers", "Open streams.", **ours).set_function(lambda: streams.open)
        Gauge("open_harnesses", "Harnesses that hold their store.", **ours).set_function(
            lambda: sum(each.is_open for each in self.harnesses)
        )
        self.reopenings = Counter("reopenings", "Times that a poisoned harness was opened again.", **ours)
        self.requests = Counter("http_requests", "Requests answered.", ["operation", "status"], **ours)
        self.durations = Histogram("http_response_seconds", "Time until a response starts.", ["operation"], **ours)
        self._started = Counter("runs_started", "Runs started.", **ours)
        self._ended = Counter("runs_ended", "Runs ended: done, or why unanswered.", ["result"], **ours)
        self._responses = Counter("model_responses", "Model responses: ok, or their error.", ["result"], **ours)
        self._calls = Counter("tool_calls", "Tool results: ok, or their error.", ["result"], **ours)
        self._tokens = Counter("tokens", "Tokens of the models' responses.", ["kind"], **ours)
        self._cost = Counter("cost_dollars", "Cost of the models' responses, where it is known.", **ours)
        self.vitals = Vitals(self.harnesses)
        for name, meaning in _VITALS.items():
            Gauge(name, meaning, **ours).set_function(partial(self._vital, name))
        Gauge("oldest_approval_seconds", "How long the oldest approval has waited.", **ours).set_function(self._waited)

    def _vital(self, name: str) -> float:
        return float(getattr(self.vitals.latest, name))

    def _waited(self) -> float:
        since = self.vitals.latest.oldest_approval
        return 0 if since is None else max(0, now_of(self.harnesses[0]) - since)

    def follow(self, harness: Harness[Any]) -> None:
        self.harnesses.append(harness)
        harness.subscribe(self._count)

    def _count(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._started.inc()
        elif type(event) is RunEnded:
            self._ended.labels(event.reason or "done").inc()
        elif type(event) is Entry and event.kind == "tool_result":
            self._calls.labels(event.error or "ok").inc()
        elif type(event) is Entry and event.kind == "assistant":
            self._responses.labels(event.error or "ok").inc()
            usage = event.data.get("usage", {})
            self._cost.inc(usage.get("cost", 0))
            for kind in _TOKEN_KINDS:
                if count := usage.get(f"{kind}_tokens"):
                    self._tokens.labels(kind).inc(count)
