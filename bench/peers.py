"""Kvrocks and Redis, from conda-forge, and the load that redis-benchmark makes."""

import csv
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench.resp import Client, ServerError
from bench.servers import Database, run

KVROCKS = "kvrocks=2.14.0"
REDIS = "redis-server=8.8.0"


def installed(package: str, program: str) -> Path:
    root = Path(os.environ.get("PEERS") or Path.home() / ".cache/rutile/peers")
    prefix = root / package.replace("=", "-")
    if not (prefix / "bin" / program).exists():
        install = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", package]
        subprocess.run(install, check=True, stdout=sys.stderr)
    return prefix / "bin" / program


def kvrocks(*options: str) -> AbstractContextManager[Database]:
    """By default it does not sync."""
    return _serve(installed(KVROCKS, "kvrocks"), *options)


def redis() -> AbstractContextManager[Database]:
    return redis_in_memory("--appendonly", "yes", "--appendfsync", "always")


def redis_in_memory(*options: str) -> AbstractContextManager[Database]:
    return _serve(installed(REDIS, "redis-server"), "--save", "", *options)


@contextmanager
def _serve(program: Path, *options: str) -> Iterator[Database]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ping() -> bool | None:
        with suppress(OSError, ServerError), Client(port) as client:
            return client.call("PING") == b"PONG"
        return None

    with run(
        program, "--port", str(port), "--bind", "127.0.0.1", "--dir", ".", *options
    ) as process:
        process.wait_for(ping)
        yield Database(port, process.log.parent, process)


@dataclass(frozen=True)
class Result:
    rate: float
    p99_ms: float | None


@dataclass(frozen=True)
class Load:
    """`__rand_int__` in a command stands for one of `keys` numbers."""

    requests: int
    keys: int
    depth: int = 1
    clients: int = 50
    most_seconds: float = 120

    def measure(self, db: Database, command: Sequence[str]) -> Result:
        """A server that is too slow to finish is judged by what it has served."""
        sizes = {
            "-p": db.port,
            "-c": self.clients,
            "-P": self.depth,
            "-n": self.requests,
            "-r": self.keys,
        }
        words = [str(word) for pair in sizes.items() for word in pair]
        words = [
            str(installed(REDIS, "redis-benchmark")),
            "-h",
            "127.0.0.1",
            "--csv",
            *words,
            *command,
        ]
        before, started = _served(db), time.monotonic()
        try:
            done = subprocess.run(
                words, capture_output=True, text=True, timeout=self.most_seconds, check=False
            )
        except subprocess.TimeoutExpired:
            return Result((_served(db) - before) / (time.monotonic() - started), None)
        if done.returncode != 0:
            raise ServerError(f"{command[0]} failed: {done.stderr.strip()}")
        *_, row = csv.DictReader(done.stdout.splitlines())
        return Result(float(row["rps"]), float(row["p99_latency_ms"]))


def _served(db: Database) -> int:
    with db.connect() as client:
        return int(client.info("stats")["total_commands_processed"])
