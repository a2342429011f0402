"""Far more keys than the cache holds, beside Kvrocks with a cache of the same size."""

import random
import time
from contextlib import suppress
from pathlib import Path

from bench import peers, report
from bench.resp import Client
from bench.servers import Database, Setup, rutile

SIZES = [2_000_000, 20_000_000]
KEYS_PER_COMMAND = 1_000
VALUE_BYTES = 100
REQUESTS = {1: 200_000, 16: 1_000_000}
ROUNDS = 3
QUIET_SECONDS = 10


def run(setup: Setup) -> None:
    columns = [f"{name} × {depth}" for depth in REQUESTS for name in ("GET", "SET")]
    title = "50 clients on random keys, by depth of pipeline: requests a second, and p99 in ms"
    report.table(title, "server", "keys", *columns, "peak memory MiB", "disk MiB", "in tables")
    for name, start in (
        ("Rutile", rutile()),
        ("Kvrocks", peers.kvrocks("--rocksdb.block_cache_size", "256")),
    ):
        with start as db, db.connect() as client:
            loaded = 0
            for size in map(setup.scaled, SIZES):
                fill(client, range(loaded, size))
                loaded = size
                settle(db, QUIET_SECONDS * setup.scale)
                cells = [cell for depth in REQUESTS for cell in measure(setup, db, size, depth)]
                settle(db, QUIET_SECONDS * setup.scale)
                space = db.memory_bytes("VmHWM"), db.disk_bytes(), db.disk_bytes(is_table)
                sizes = map(report.mebibytes, space)
                report.row(name, f"{size:,}", *cells, *sizes)


def value() -> bytes:
    """Neither server's compression makes this shorter."""
    return random.randbytes(VALUE_BYTES // 2).hex().encode()


def fill(client: Client, numbers: range) -> None:
    # These are the names that redis-benchmark makes.
    for first in numbers[::KEYS_PER_COMMAND]:
        some = range(first, min(first + KEYS_PER_COMMAND, numbers.stop))
        client.call("MSET", *(word for n in some for word in (b"key:%012d" % n, value())))


def is_table(file: Path) -> bool:
    return file.suffix in (".table", ".sst")


def read_tables(db: Database) -> None:
    """So that the operating system has them cached, for both servers alike."""
    for file in filter(is_table, db.files()):
        with suppress(FileNotFoundError):
            file.read_bytes()


def settle(db: Database, seconds: float) -> None:
    """Waits for the compactions that writing has left."""
    before, size = -1, db.disk_bytes()
    while size is not None and abs(size - before) > 1 << 20:
        time.sleep(seconds)
        before, size = size, db.disk_bytes()


def measure(setup: Setup, db: Database, keys: int, depth: int) -> list[str]:
    load = peers.Load(setup.scaled(REQUESTS[depth]), keys, depth)
    commands = (["GET", "key:__rand_int__"], ["SET", "key:__rand_int__", value().decode()])
    cells = []
    for command in commands:
        read_tables(db)
        results = [load.measure(db, command) for _ in range(ROUNDS)]
        median = sorted(results, key=lambda result: result.rate)[ROUNDS // 2]
        cells.append(f"{median.rate:,.0f} ({median.p99_ms})")
    return cells
