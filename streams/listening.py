"""Taking a port early, so that a busy one is reported before anything slow begins."""

import socket
from collections.abc import Callable

from tokentape.schemas.base import OperatorError

BACKLOG = 4096


def listen(
    host: str, port: int, check: Callable[[str], None] = lambda address: None
) -> socket.socket:
    """`check` may refuse the address that the name stands for, before it is bound."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        check(str(address[0]))
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise OperatorError(f"cannot listen on {host} port {port}: {cause}") from None
