import os

import pytest


@pytest.fixture(autouse=True)
def no_users_lmcache_settings(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("LMCACHE_")]:
        monkeypatch.delenv(name)
