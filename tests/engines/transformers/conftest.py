import pytest

from kvloom.engines.transformers import CachedModel

from tiny import tiny


@pytest.fixture
def wrap(cleanup):
    """Return a function that makes a `CachedModel` with a small cache, which is closed after the test."""

    def wrap(model, **settings):
        settings = {"memory": "16MiB", "chunk_size": 16} | settings
        return cleanup.enter_context(CachedModel(model, **settings))

    return wrap


@pytest.fixture
def cached(wrap):
    """Return a tiny Llama with a cache."""
    return wrap(tiny())


@pytest.fixture
def unchecked_hits(monkeypatch):
    """Turn off the check of each hit, so that a test or its control depends on the model's identity alone."""
    monkeypatch.setattr("kvloom.engines.transformers.load.is_hit_reproduced", lambda *_: True)
