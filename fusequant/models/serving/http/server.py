"""The socket, and uvicorn on it."""

import ipaddress
import socket
from collections.abc import Callable

import uvicorn

from fusequant.errors import FuseQuantError
from fusequant.models.serving.http.api import Api


def listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use shows at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise FuseQuantError(
            f"can't listen on {host!r}, port {port}: {error}; choose another --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit; a token is a packet
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    """At SIGTERM or SIGINT it stops listening and lets requests finish. It also ends if the model has failed."""

    def __init__(self, api: Api, announce: Callable[[str], None]) -> None:
        super().__init__(uvicorn.Config(api, ws="none", lifespan="on", log_config=None, access_log=False))
        self.api, self.announce = api, announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (listener.getsockname() for listener in sockets or ()):
            self.announce(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.api.engine.failure is not None
