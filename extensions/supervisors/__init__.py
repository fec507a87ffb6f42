"""Supervisors, which start tasks and subagents again when they fail."""

from .definitions import Child, RestartPolicy
from .supervisor import ChildInfo, Supervisor

__all__ = ["Child", "ChildInfo", "RestartPolicy", "Supervisor"]
