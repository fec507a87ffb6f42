"""Several hosts on one PostgreSQL."""

from .member import Member

__all__ = ["Member"]
