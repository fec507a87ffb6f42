import pytest

from support.namespaces import network  # noqa: F401


@pytest.fixture
def marks(tmp_path):
    """A file outside the store, to which each start of a tool adds a line."""
    path = tmp_path / "marks"
    path.touch()
    return path
