"""Logging a warning that may recur on every query."""

import logging
import time
from collections.abc import Iterable

_logger = logging.getLogger("llama_index_crag")
_QUIET_SECONDS = 60
_REMEMBERED = 256


class WarningsLog:
    """Logs each distinct message at most once a minute. Every `Correction` still lists all of its own."""

    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def __reduce__(self) -> tuple[type["WarningsLog"], tuple[()]]:
        return WarningsLog, ()

    def warn(self, message: str) -> None:
        now, last = time.monotonic(), self._logged.get(message)
        if last is None or now - last >= _QUIET_SECONDS:
            if len(self._logged) >= _REMEMBERED:
                self._logged.clear()
            self._logged[message] = now
            _logger.warning("%s", "".join(c if c.isprintable() else " " for c in message))

    def warn_all(self, messages: Iterable[str]) -> None:
        for message in dict.fromkeys(messages):
            self.warn(message)
