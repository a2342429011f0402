"""What the embedded store does under a mass deletion, a slow read and a steady queue."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from bench import report
from bench.resp import Client, Command
from bench.servers import Database, Setup, rutile

VALUE_BYTES = 4_000
VALUES = 850_000
PER_COMMAND = 250
MOST_SECONDS = 120
# Ten to twenty seconds in a release build.
SLOW_READ_LOOPS = 600_000_000
SLOW_READ = """
redis.call('GET', KEYS[1])
local sum = 0
for i = 1, tonumber(ARGV[1]) do sum = sum + i % 7 end
return redis.call('STRLEN', KEYS[1])
"""
QUEUE_BYTES_PER_SECOND = 300_000
QUEUE_SECONDS = 20
JOB_BYTES = 1_000
JOBS_PER_BATCH = 10
SECTOR_BYTES = 512


def run(setup: Setup) -> None:
    for measure in (mass_deletion, slow_read, queue):
        with rutile("--script-time-limit", "0") as db, db.connect() as client:
            measure(setup, db, client)


def fill(client: Client, numbers: range) -> None:
    for first in numbers[::PER_COMMAND]:
        pairs = (
            (f"key:{n}", random.randbytes(VALUE_BYTES)) for n in range(first, first + PER_COMMAND)
        )
        client.call("MSET", *(word for pair in pairs for word in pair))


@contextmanager
def steady_writes(db: Database) -> Iterator[list[float]]:
    """Gives the time that each write has taken."""
    times: list[float] = []
    stop = Event()

    def write() -> None:
        with db.connect() as client:
            while not stop.wait(0.002):
                started = time.monotonic()
                client.call("SET", f"steady:{len(times) % 1000}", random.randbytes(VALUE_BYTES))
                times.append(time.monotonic() - started)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            yield times
        finally:
            stop.set()
        writing.result()


def mass_deletion(setup: Setup, db: Database, client: Client) -> None:
    values = setup.scaled(VALUES)
    fill(client, range(values))
    db.settle()
    before = db.disk_bytes() or 0
    with steady_writes(db) as times:
        started, doomed = time.monotonic(), range(0, values, 3)
        for first in range(0, len(doomed), PER_COMMAND):
            client.call("DEL", *(f"key:{n}" for n in doomed[first : first + PER_COMMAND]))
        # What is deleted behind a merge that is under way may wait for the next one.
        goal = before - len(doomed) * VALUE_BYTES * 2 / 3
        while (db.disk_bytes() or 0) > goal and time.monotonic() < started + MOST_SECONDS:
            time.sleep(0.5)
        seconds = time.monotonic() - started
    title = "Deleting a third of the keys beside steady writes, until two thirds of that is back"
    report.table(title, "MiB before", "MiB after", "seconds", "writes", "p99 ms", "slowest ms")
    report.row(
        *map(report.mebibytes, (before, db.disk_bytes())),
        f"{seconds:.0f}",
        f"{len(times):,}",
        *map(report.milliseconds, (report.percentile(times, 99), max(times))),
    )


def slow_read(setup: Setup, db: Database, client: Client) -> None:
    def read() -> None:
        with db.connect() as reader:
            reader.call("EVAL_RO", SLOW_READ, 1, "key:0", setup.scaled(SLOW_READ_LOOPS))

    fill(client, range(PER_COMMAND))
    with ThreadPoolExecutor(1) as pool:
        reading, written, keys = pool.submit(read), 0, range(0, 100 * PER_COMMAND)
        while not reading.done():
            fill(client, keys)
            written += len(keys) * VALUE_BYTES
        reading.result()
    report.table("Overwriting beside one slow read", "MiB written", "peak memory MiB")
    report.row(*map(report.mebibytes, (written, db.memory_bytes("VmHWM"))))


def queue(setup: Setup, db: Database, client: Client) -> None:
    def written_bytes() -> int:
        """By anyone. A process's own count takes in a whole folio of the cache for each change."""
        device = Path(db.folder or ".").stat().st_dev
        counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
        return int(counts.split()[6]) * SECTOR_BYTES

    title = f"A queue of jobs of {JOB_BYTES:,} bytes at {QUEUE_BYTES_PER_SECOND:,} bytes a second"
    report.table(title, "jobs for each push and pop", "bytes written to disk for each")
    client.call("RPUSH", "queue", *(random.randbytes(JOB_BYTES) for _ in range(1000)))
    for jobs in (1, JOBS_PER_BATCH):
        before, started, pushed = written_bytes(), time.monotonic(), 0
        while (elapsed := time.monotonic() - started) < QUEUE_SECONDS * setup.scale:
            time.sleep(max(0, pushed / QUEUE_BYTES_PER_SECOND - elapsed))
            push: Command = ["RPUSH", "queue", *(random.randbytes(JOB_BYTES) for _ in range(jobs))]
            client.pipeline([push, ["LPOP", "queue", jobs]])
            pushed += jobs * JOB_BYTES
        report.row(str(jobs), f"{(written_bytes() - before) / pushed:.1f}")
