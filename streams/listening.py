"""Taking a port early, so that a busy one is reported before anything slow begins."""

import socket

from tokentape.schemas.base import OperatorError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise OperatorError(f"cannot listen on {host} port {port}: {cause}") from None
