import pytest

from kvloom.engines.transformers import CachedModel

from tiny import tiny


@pytest.fixture
def wrap(cleanup):
    def wrap(model, **settings):
        return cleanup.enter_context(CachedModel(model, **{"memory": "16MiB", "chunk_size": 16} | settings))

    return wrap


@pytest.fixture
def cached(wrap):
    return wrap(tiny())


@pytest.fixture
def unchecked_hits(monkeypatch):
    """Hits are not computed again, so that a test or its control depends on the model's identity alone."""
    monkeypatch.setattr("kvloom.engines.transformers.batch.is_reproduced", lambda *_, **__: True)
