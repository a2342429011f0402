"""Many clients that each wait for a reply before they send again.

Unlike redis-benchmark they can send a transaction, and they tell errors from results.
"""

import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from bench.resp import Command, encode

# How long the requests that were too late to count may go on, so that they disturb nobody else.
DRAIN_SECONDS = 2


@dataclass
class Tally:
    """The requests that were answered in time."""

    succeeded: int = 0
    failed: int = 0


@dataclass
class _Pending:
    connection: socket.socket
    replies: int
    received: bytes = b""


def parse(data: bytes, replies: int, start: int = 0) -> tuple[int, bool] | None:
    """Where that many replies end, and whether any is a failure. `None` if they are not whole."""
    has_failed = False
    for _ in range(replies):
        end = data.find(b"\r\n", start)
        if end < 0:
            return None
        kind, text, start = data[start : start + 1], data[start + 1 : end], end + 2
        # A null array is an EXEC that did nothing.
        has_failed |= kind == b"-" or (kind, text) == (b"*", b"-1")
        if kind == b"$" and text != b"-1":
            start += int(text) + 2
        elif kind == b"*":
            if (inner := parse(data, int(text), start)) is None:
                return None
            start, has_failed = inner[0], has_failed or inner[1]
    return (start, has_failed) if start <= len(data) else None


def run(port: int, clients: int, seconds: float, request: Callable[[], Sequence[Command]]) -> Tally:
    """A connection that the server closes counts as a failure, and is opened again."""

    def connect() -> socket.socket:
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def send(connection: socket.socket) -> None:
        commands = request()
        pending[connection.fileno()] = _Pending(connection, len(commands))
        connection.sendall(b"".join(map(encode, commands)))

    def start(connection: socket.socket) -> None:
        selector.register(connection, selectors.EVENT_READ)
        send(connection)

    tally = Tally()
    pending: dict[int, _Pending] = {}
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        connections = [connect() for _ in range(clients)]
        end = time.monotonic() + seconds
        for connection in connections:
            start(connection)
        while selector.get_map() and (left := end + DRAIN_SECONDS - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                own, data = pending[key.fd], b""
                with suppress(ConnectionResetError):
                    data = own.connection.recv(1 << 16)
                own.received += data
                parsed = parse(own.received, own.replies)
                if data and parsed is None:
                    continue
                if time.monotonic() >= end:
                    selector.unregister(own.connection)
                elif parsed is None:
                    tally.failed += 1
                    selector.unregister(own.connection)
                    own.connection.close()
                    start(connect())
                else:
                    tally.failed += parsed[1]
                    tally.succeeded += not parsed[1]
                    send(own.connection)
    return tally
