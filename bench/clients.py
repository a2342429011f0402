"""Many clients that each wait for a reply before they send again.

Unlike redis-benchmark they can send a transaction, and they tell errors from results.
"""

import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bench.resp import TIMEOUT_SECONDS, Command, ServerError, encode


@dataclass
class Tally:
    """The requests that were answered in time."""

    succeeded: int = 0
    failed: int = 0


@dataclass
class _Pending:
    replies: int = 0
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
    """Returns once the server has also answered the requests that were too late to count."""

    def send(connection: socket.socket, pending: _Pending) -> None:
        commands = request()
        pending.replies, pending.received = len(commands), b""
        connection.sendall(b"".join(map(encode, commands)))

    tally = Tally()
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        connections = {}
        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections[connection.fileno()] = connection
        end = time.monotonic() + seconds
        for connection in connections.values():
            send(connection, selector.register(connection, selectors.EVENT_READ, _Pending()).data)
        while selector.get_map():
            if not (ready := selector.select(TIMEOUT_SECONDS)):
                raise ServerError(f"no reply in {TIMEOUT_SECONDS} s")
            for key, _ in ready:
                connection, pending = connections[key.fd], key.data
                if not (data := connection.recv(1 << 16)):
                    raise ServerError("the server closed a connection")
                pending.received += data
                if (parsed := parse(pending.received, pending.replies)) is None:
                    continue
                if time.monotonic() >= end:
                    selector.unregister(connection)
                    continue
                tally.failed += parsed[1]
                tally.succeeded += not parsed[1]
                send(connection, pending)
    return tally
