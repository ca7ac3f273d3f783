"""Errors that several layers raise."""


class Unavailable(ValueError):
    """The settings cannot be met now, but may be in a moment: a port is in use, or memory is short.

    A command exits with status 1 for it, so that a supervisor starts it again, and with 2 for any other ValueError.
    """
