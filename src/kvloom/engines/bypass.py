"""How an adapter says that it cannot serve a request exactly."""


class Bypass(Exception):
    """The request runs uncached. `reason` names the counter, and the message says what was found."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
