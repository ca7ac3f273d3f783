import pytest

import kvloom


@pytest.fixture
def admin_of():
    """Return a function that gives an `Admin` for a cache's daemon."""

    def admin_of(cache):
        cache.stats()  # a round trip, so that the daemon has handled all that this client has sent
        return kvloom.Admin(cache.address)

    return admin_of
