"""What a replica or a backup costs pipelined SET."""

import socket
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from bench import peers, report
from bench.resp import ServerError, encode
from bench.servers import Database, Setup, database

ROUNDS = 5
REQUESTS = 480_000
KEYS = 160_000
DEPTH = 16
MOST_SECONDS = 10
COMMAND = ["SET", "s:__rand_int__", "v" * 100]
CATCH_UP_MS = 30_000
# The reader of the stream never acknowledges, and must not be dropped for that.
OPTIONS = ["--repl-timeout", "3600"]


@contextmanager
def stream_reader(db: Database) -> Iterator[None]:
    """Takes the stream and drops it, so that, like a replica elsewhere, it uses little CPU here."""

    def drain() -> None:
        buffer = bytearray(1 << 20)
        with suppress(OSError):
            while link.recv_into(buffer):
                pass

    with socket.create_connection(("127.0.0.1", db.port)) as link:
        link.sendall(encode(["REPLCONF", "listening-port", 0]) + encode(["PSYNC", "?", -1]))
        reader = threading.Thread(target=drain)
        reader.start()
        try:
            with keeping_its_replica(db):
                yield
        finally:
            link.shutdown(socket.SHUT_RDWR)
            reader.join()


@contextmanager
def redis_replica(db: Database) -> Iterator[None]:
    with (
        peers.redis_in_memory("--replicaof", "127.0.0.1", str(db.port)) as replica,
        keeping_its_replica(db),
    ):
        yield
        with db.connect() as master, replica.connect() as copy:
            acknowledged = master.call("WAIT", 1, CATCH_UP_MS)
            if acknowledged != 1 or master.call("DBSIZE") != copy.call("DBSIZE"):
                raise ServerError("the replica has not caught up")


@contextmanager
def keeping_its_replica(db: Database) -> Iterator[None]:
    """Waits for the replica, and voids the measurement if that was dropped meanwhile."""
    with db.connect() as client:

        def is_online() -> bool:
            return "state=online" in client.info("replication").get("slave0", "")

        db.process.wait_for(lambda: is_online() or None)
        yield
        if not is_online() or client.info("stats")["sync_full"] != "1":
            raise ServerError("the replica was dropped")


@contextmanager
def keeping_its_backup(db: Database) -> Iterator[None]:
    """Waits for the first snapshot, and afterwards for the backup to have all the writes."""
    with db.connect() as client:

        def reaches(second: float) -> bool:
            return int(client.info("persistence")["backup_last_time"]) > second

        db.process.wait_for(lambda: reaches(0) or None)
        yield
        end = time.time()
        db.process.wait_for(lambda: reaches(end) or None)


BACKUP = "a backup, to a folder on the same disk"
READERS: dict[str, Callable[[Database], AbstractContextManager[None]]] = {
    "none": lambda _: nullcontext(),
    "a replica that only reads the stream": stream_reader,
    "a Redis replica, on the same cores": redis_replica,
    BACKUP: keeping_its_backup,
}


def run(setup: Setup) -> None:
    load = peers.Load(setup.scaled(REQUESTS), setup.scaled(KEYS), DEPTH, most_seconds=MOST_SECONDS)
    rates, costs = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for name, attach in READERS.items():
            with (
                tempfile.TemporaryDirectory() as backups,
                database(setup, *OPTIONS, "--backup-dir", backups if name == BACKUP else "") as db,
                attach(db),
            ):
                used, started = db.cpu_seconds(), time.monotonic()
                rate = load.measure(db, COMMAND).rate
                served = min(load.requests, rate * (time.monotonic() - started))
                rates[name].append(rate)
                costs[name].append((db.cpu_seconds() - used) / served)
    report.table(
        f"SET from 50 clients in pipelines of {DEPTH}, median of {ROUNDS} rounds",
        "reader of the change log",
        "SET/s",
        "share of the rate with none",
        "the master's CPU µs for each",
    )
    for name, each in rates.items():
        rate, alone = statistics.median(each), statistics.median(rates["none"])
        cost = statistics.median(costs[name])
        report.row(name, f"{rate:,.0f}", f"{rate / alone:.0%}", f"{cost * 1e6:.2f}")
