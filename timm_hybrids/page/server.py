"""Serving the page on the loopback address."""

import logging
import os
import socket

from waitress.server import create_server

from ..errors import HybridsError, option
from .app import HOST, MOST_REQUEST_BYTES, Access, make_app
from .session import Session

# More than the connections of one browser, so that a label never waits behind thumbnails.
THREADS = 8


def listen(port: int) -> socket.socket:
    """On a free port, if `port` is 0."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise HybridsError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}); choose another, or "
            f"leave out {option('port')}."
        ) from error


class PageServer:
    def __init__(self, session: Session, listener: socket.socket) -> None:
        self.access = Access(port=listener.getsockname()[1])
        self.address = self.access.address(self.access.token)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A short wait is no news.
        self._server = create_server(
            make_app(session, self.access),
            sockets=[listener],
            threads=THREADS,
            max_request_body_size=MOST_REQUEST_BYTES,
        )

    def run(self) -> None:
        """Returns after Ctrl-C, once the requests under way are answered."""
        self._server.run()
