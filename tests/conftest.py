import gc

from support.postgres import postgres_server, postgres_url

__all__ = ["postgres_server", "postgres_url"]

gc.set_threshold(50_000)


def pytest_collection_finish():
    """Every full collection would otherwise walk all that the suite has imported."""
    gc.freeze()
