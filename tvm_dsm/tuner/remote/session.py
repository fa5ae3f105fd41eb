"""The client's side of one RPC session. It runs in a worker process, since TVM's calls cannot time out."""

import json
from typing import Any

from tvm import rpc

from .address import Address
from .serving import PREFIX

_session: rpc.RPCSession


def count_servers(address: Address) -> int:
    listed = rpc.connect_tracker(address.host, address.port).summary()["server_info"]
    return sum(each["key"] == f"server:{address.key}" for each in listed)


def connect(address: Address, target: str) -> dict[str, Any]:
    """Waits for a free server, and describes it. The description is empty if tvm_dsm did not start the server."""
    global _session
    _session = rpc.connect_tracker(address.host, address.port).request(address.key, address.priority, max_retry=1)
    try:
        describe = _session.get_function(PREFIX + "describe")
    except AttributeError:
        return {}
    return json.loads(str(describe(target)))


def call(name: str, *args: Any) -> Any:
    reply = _session.get_function(PREFIX + name)(*args)
    return reply and json.loads(str(reply))
