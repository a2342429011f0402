"""A small blocking RESP2 client."""

import socket
from collections.abc import Sequence
from typing import Self, TypeAlias

Command: TypeAlias = Sequence[bytes | str | int]
Reply: TypeAlias = "bytes | int | list[Reply] | None"

TIMEOUT_SECONDS = 300


class ServerError(Exception):
    """The server refused a command, or gave an answer that voids the measurement."""


def encode(command: Command) -> bytes:
    words = [word if isinstance(word, bytes) else str(word).encode() for word in command]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


class Client:
    """One connection to a server on this machine. An error reply is raised."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._input.close()
        self._socket.close()

    def call(self, *command: bytes | str | int) -> Reply:
        return self.exchange(encode(command), 1)[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Reply]:
        return self.exchange(b"".join(map(encode, commands)), len(commands))

    def exchange(self, request: bytes, replies: int) -> list[Reply]:
        """Sends commands that are encoded already, which keeps the encoding out of a timing."""
        self._socket.sendall(request)
        return [self._read() for _ in range(replies)]

    def info(self, section: str) -> dict[str, str]:
        text = self.call("INFO", section)
        if not isinstance(text, bytes):
            raise ServerError(f"INFO gave {text!r}")
        return dict(line.split(":", 1) for line in text.decode().splitlines() if ":" in line)

    def _read(self) -> Reply:
        line = self._input.readline()
        kind, rest = line[:1], line[1:-2]
        match kind:
            case b"+":
                return rest
            case b":":
                return int(rest)
            case b"$" | b"*" if rest == b"-1":
                return None
            case b"$":
                return self._input.read(int(rest) + 2)[:-2]
            case b"*":
                return [self._read() for _ in range(int(rest))]
            case b"":
                raise ServerError("the server closed the connection")
            case _:
                raise ServerError(line.decode(errors="replace").strip())
