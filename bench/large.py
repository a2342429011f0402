"""Far more keys than the cache holds, beside Kvrocks with a cache of the same size."""

import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bench import peers, report
from bench.resp import Client
from bench.servers import Database, Setup, rutile

KEYS = 20_000_000
KEYS_PER_COMMAND = 1_000
VALUE_BYTES = 100
REQUESTS = {1: 100_000, 16: 300_000}
# Few enough that most of the tables stay out of the operating system's cache.
COLD_REQUESTS = 40_000
ROUNDS = 3


def run(setup: Setup) -> None:
    keys = setup.scaled(KEYS)
    with rutile() as ours, peers.kvrocks("--rocksdb.block_cache_size", "256") as theirs:
        servers = {"Rutile": ours, "Kvrocks": theirs}
        for db in servers.values():
            with db.connect() as client:
                fill(client, range(keys))
            db.settle()
        title = f"50 clients on {keys:,} keys: requests a second, and p99 in ms"
        report.table(title, "tables in the system's cache", "workload", *servers, "÷ Kvrocks")
        for is_cached in (True, False):
            for depth, requests in REQUESTS.items():
                load = peers.Load(
                    setup.scaled(requests if is_cached else COLD_REQUESTS), keys, depth
                )
                for command in (["GET"], ["SET", value().decode()]):
                    command.insert(1, "key:__rand_int__")
                    prepare = read_tables if is_cached else drop_tables
                    results = measure([ours, theirs], load, command, prepare)
                    report.row(
                        "yes" if is_cached else "no",
                        f"{command[0]} × {depth}",
                        *(f"{result.rate:,.0f} ({result.p99_ms})" for result in results),
                        f"{results[0].rate / results[1].rate:.2f}",
                    )
        report.table("Afterwards", "server", "peak memory MiB", "disk MiB", "in tables")
        for name, db in servers.items():
            space = db.memory_bytes("VmHWM"), db.disk_bytes(), db.disk_bytes(is_table)
            report.row(name, *map(report.mebibytes, space))
        print(f"\nAfter a kill, Rutile serves again in {restart_seconds(ours, keys):.2f} s.")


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
    for file in filter(is_table, db.files()):
        with suppress(FileNotFoundError):
            file.read_bytes()


def drop_tables(db: Database) -> None:
    for file in filter(is_table, db.files()):
        with suppress(FileNotFoundError), file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(
    servers: list[Database],
    load: peers.Load,
    command: list[str],
    prepare: Callable[[Database], None],
) -> list[peers.Result]:
    """The median run of each. They take turns, since the machine's speed drifts."""
    runs: list[list[peers.Result]] = [[] for _ in servers]
    for _ in range(ROUNDS):
        for db, results in zip(servers, runs, strict=True):
            prepare(db)
            results.append(load.measure(db, command))
            db.settle()
    return [sorted(results, key=lambda result: result.rate)[ROUNDS // 2] for results in runs]


def restart_seconds(db: Database, keys: int) -> float:
    """Kills the server just after writes, so that there is a log to replay."""
    peers.Load(keys // 80, keys, 16).measure(db, ["SET", "key:__rand_int__", value().decode()])
    db.process.popen.kill()
    db.process.popen.wait()
    drop_tables(db)
    started = time.monotonic()
    with rutile("--dir", str(db.folder)) as again, again.connect() as client:
        client.call("GET", b"key:%012d" % 0)
        return time.monotonic() - started
