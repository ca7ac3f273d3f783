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
