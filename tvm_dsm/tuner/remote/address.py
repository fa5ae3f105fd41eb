"""Where the servers are listed."""

import re
from dataclasses import dataclass
from typing import Any

from ...errors import OptionError

DEFAULT_KEY = "default"
_ADDRESS = re.compile(r"\[?(?P<host>[^\s/\[\]]+?)\]?:(?P<port>[0-9]{1,5})(?:/(?P<key>[^\s:]+))?")


@dataclass(frozen=True)
class Address:
    """A tracker, and the key that its servers of one kind have."""

    host: str
    port: int
    key: str
    priority: int = 1

    @staticmethod
    def of(given: Any) -> "Address":
        """From text, or from MetaSchedule's RPCConfig."""
        text = given
        if hasattr(given, "tracker_host"):
            text = f"{given.tracker_host}:{given.tracker_port}/{given.tracker_key or DEFAULT_KEY}"
        match = _ADDRESS.fullmatch(text) if isinstance(text, str) else None
        if not match or not 0 < int(match["port"]) < 2**16:
            raise OptionError(f'rpc must be a tracker and a key, such as "127.0.0.1:9190/h100", not {given!r}.')
        priority = getattr(given, "session_priority", 1)
        return Address(match["host"], int(match["port"]), match["key"] or DEFAULT_KEY, priority)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.key}"
