import json

import pytest


@pytest.fixture
def export(monkeypatch):
    """Give a function that sets LMCACHE_ variables, named without that prefix. A dict is set as JSON."""

    def export(**variables):
        for name, value in variables.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            monkeypatch.setenv(f"LMCACHE_{name}", text)

    return export
