"""The configuration of a harness: all that outlasts one opening of its store."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...storage import RepertoryError, Storage
from ..errors import InvalidInput, ToolError, describe
from ..ledger.feed import log
from ..system.clock import Clock
from .agents import CompactionPolicy
from .checks import require_number, require_plain_function, require_type
from .cluster import Partitions
from .environment import EnvironmentFactory
from .model import Provider
from .registry import Registry
from .retries import RetryPolicy
from .workers import Workers


@dataclass(frozen=True, slots=True)
class Report:
    """Something went wrong that no caller is there to be told of."""

    kind: Literal[
        "faulted",
        "failed",
        "retried",
        "tool",
        "hook",
        "restarted",
        "interrupted",
        "restart_limit",
        "blocked",
        "abandoned",
        "damaged",
        "poisoned",
    ]
    message: str
    task_id: str | None = None
    error: BaseException | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """`Harness` describes the fields."""

    storage: Storage
    partition: int | None
    mode: Literal["run", "edit", "read"] = "run"
    """To "edit" is to commit with no supervisor, so no task is recovered or run. To "read" is to see one snapshot."""
    partitions: Partitions | None = None
    """Set by the member of a cluster that opens this partition."""
    registry: Registry
    providers: Mapping[str, Provider]
    deps: Callable[[], Any]
    environment: EnvironmentFactory | None
    workers: Workers
    retry: RetryPolicy
    compaction: CompactionPolicy
    continue_after_failure: bool
    max_active_runs: int | None
    restart_limit: int
    on_report: Callable[[Report], object] | None
    shown_errors: tuple[type[BaseException], ...]
    usage_by: tuple[str, ...] | None
    clock: Clock
    cache_bytes: int

    def __post_init__(self) -> None:
        require_number("max_active_runs", self.max_active_runs, 1, whole=True, optional=True)
        require_number("restart_limit", self.restart_limit, 1, whole=True)
        require_number("cache_bytes", self.cache_bytes, 0, whole=True)
        require_type("workers=", self.workers, Workers, "Workers(processes=8)")
        require_type("retry=", self.retry, RetryPolicy, "RetryPolicy(retries=0)")
        require_type("compaction=", self.compaction, CompactionPolicy, "CompactionPolicy(automatic=False)")
        for what, function in (("environment=", self.environment), ("on_report=", self.on_report)):
            if function is not None:
                require_plain_function(what, function)
        for name, provider in self.providers.items():
            if not (isinstance(provider, Provider) and isinstance(name, str) and "/" not in name):
                raise InvalidInput(
                    f'providers= maps names without "/" to Providers, and has {name!r}: {provider!r:.80}.'
                )
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in self.shown_errors):
            raise InvalidInput(f"shown_errors= is written as in [LookupError], not {self.shown_errors!r:.80}.")

    def report(self, report: Report) -> None:
        if isinstance(report.error, ToolError) and report.kind == "tool":  # It is part of a model's daily work.
            log.info("%s", report.message)
        else:
            level = logging.WARNING if report.kind in ("failed", "retried", "restarted", "blocked") else logging.ERROR
            log.log(level, "%s", report.message, exc_info=report.error)
        if self.on_report is not None:
            try:
                self.on_report(report)
            except Exception:
                log.exception("The report callback raised")

    def conceal(self, error: BaseException, reference: str, shown: tuple[type, ...] = (RepertoryError,)) -> str:
        """An error as a model, a store or a caller may see it. Its text may hold a key, and is for reports alone."""
        if isinstance(error, (*shown, *self.shown_errors)):
            return describe(error)
        if isinstance(error, BaseExceptionGroup):
            return "; ".join(self.conceal(each, reference, shown) for each in error.exceptions[:10])
        return f"{type(error).__name__} (reference {reference})"
