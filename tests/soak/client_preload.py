"""What is done once for all of the soak's clients, each of which is a fork; see `forks`."""

import numba

import kvloom.client.cache  # noqa: F401

import soak.client  # noqa: F401

numba.njit(lambda: 0)()  # numba takes a second to set itself up
