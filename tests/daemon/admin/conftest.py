import pytest

import kvloom


@pytest.fixture
def admin_of():
    def admin_of(cache):
        cache.stats()  # the daemon has heard all that this client had to tell
        return kvloom.Admin(cache.address)

    return admin_of
