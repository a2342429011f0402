"""Capped sorted sets: whether a capped set ages, and what a pass costs other clients."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bench import report
from bench.resp import Client, Command, ServerError, encode
from bench.servers import Database, Setup, database

CAP = 100
FIRST_INSERTS = 1_000
INSERTS = 1_000_000
CHECKPOINTS = 10
# Well under the cap, so that every member reaches the disk before it is trimmed.
INSERT_DEPTH = 20
PROBES = 1_000
IDLE_SECONDS = 30

SETS = 1_000_000
THRESHOLD = 10
MEMBERS = 12
LOAD_DEPTH = 1_000
CLIENTS = 4
CLIENT_KEYS = 10_000
# Clients that never paused would mostly measure their own queue.
CLIENT_PAUSE_SECONDS = 0.001
BASELINE_SECONDS = 30
POLL_SECONDS = 0.25

Latencies = dict[str, list[float]]


def run(setup: Setup) -> None:
    with database(setup) as db, db.connect() as client:
        ageing(setup, db, client)
    with database(setup) as db, db.connect() as client:
        disturbance(setup, db, client)


class Feed:
    """One capped set, to which ever newer events are added."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.inserts = 0
        client.call("ZCAP", "SET", "feed", CAP)

    def add(self, count: int) -> float:
        """Adds events in one pipeline, and returns the seconds that it took."""
        numbers = range(self.inserts, self.inserts + count)
        request = b"".join(encode(["ZADD", "feed", n, f"event:{n:026}"]) for n in numbers)
        self.inserts += count
        started = time.perf_counter()
        self.client.exchange(request, count)
        return time.perf_counter() - started

    def grow_to(self, inserts: int) -> None:
        while self.inserts < inserts:
            self.add(min(INSERT_DEPTH, inserts - self.inserts))
        if (size := self.client.call("ZCARD", "feed")) != CAP:
            raise ServerError(f"the capped set has {size!r} members")


def ageing(setup: Setup, db: Database, client: Client) -> None:
    report.table(
        f"ZADD on a set that is at its cap of {CAP}",
        "after inserts",
        "p50 ms",
        "p99 ms",
        f"ZADD/s in pipelines of {INSERT_DEPTH}",
        "disk MiB",
    )
    feed, probes = Feed(client), setup.scaled(PROBES)
    later = [setup.scaled(INSERTS) * n // CHECKPOINTS for n in range(1, CHECKPOINTS + 1)]
    for checkpoint in [FIRST_INSERTS, *later]:
        if checkpoint < feed.inserts:
            continue
        feed.grow_to(checkpoint)
        disk = db.disk_bytes()
        singles = [feed.add(1) for _ in range(probes)]
        # A lone ZADD mostly waits for its commit, which would hide a growing cost.
        pipelines = [feed.add(INSERT_DEPTH) for _ in range(max(1, probes // 10))]
        report.row(
            f"{checkpoint:,}",
            *(report.milliseconds(report.percentile(singles, p)) for p in (50, 99)),
            f"{INSERT_DEPTH * len(pipelines) / sum(pipelines):,.0f}",
            report.mebibytes(disk),
        )
    time.sleep(IDLE_SECONDS * setup.scale)
    idle = f"then idle for {IDLE_SECONDS * setup.scale:g} s"
    report.row(idle, "", "", "", report.mebibytes(db.disk_bytes()))


def disturbance(setup: Setup, db: Database, client: Client) -> None:
    sets, keys = setup.scaled(SETS), setup.scaled(CLIENT_KEYS)
    members = [word for n in range(MEMBERS) for word in (b"%d" % n, b"event:%010d" % n)]
    load(client, sets, lambda n: ["ZADD", f"feed:{n}", *members])
    load(client, keys, lambda n: ["SET", f"other:{n}", n])
    client.call("CONFIG", "SET", "zset-auto-del-threshold", THRESHOLD)
    # Compactions left over from loading would flatter the comparison.
    time.sleep(IDLE_SECONDS * setup.scale)

    def whole_pass() -> None:
        client.call("ZSETAUTODEL", 0, 1)
        while (info := client.info("zset"))["current_task_type"] != "NO_TASK":
            time.sleep(POLL_SECONDS)
        if int(info["last_del_keys_num"]) != sets:
            raise ServerError(f"the pass trimmed {info['last_del_keys_num']} of {sets} sets")

    without = observe(db, keys, lambda: time.sleep(BASELINE_SECONDS * setup.scale))
    started = time.monotonic()
    during = observe(db, keys, whole_pass)
    report.table(
        f"{CLIENTS} other clients, and a pass at speed factor 1 that trims {sets:,} sets"
        f" in {time.monotonic() - started:.1f} s",
        "command",
        "p50 ms without",
        "p50 ms during",
        "p99 ms without",
        "p99 ms during",
        "p99 ratio",
    )
    for command in without:
        p50, p99 = ([report.percentile(s[command], p) for s in (without, during)] for p in (50, 99))
        report.row(command, *map(report.milliseconds, p50 + p99), f"{p99[1] / p99[0]:.2f}")


def load(client: Client, count: int, command: Callable[[int], Command]) -> None:
    for first in range(0, count, LOAD_DEPTH):
        client.pipeline([command(n) for n in range(first, min(first + LOAD_DEPTH, count))])


def observe(db: Database, keys: int, activity: Callable[[], None]) -> Latencies:
    """The latencies that clients see, by command, for as long as `activity` takes."""
    done = threading.Event()
    latencies: Latencies = {"GET": [], "SET": []}

    def read_and_write(seed: int) -> None:
        pick = random.Random(seed).randrange
        with db.connect() as client:
            while True:
                for name, *values in (["GET"], ["SET", "value"]):
                    request = encode([name, f"other:{pick(keys)}", *values])
                    started = time.perf_counter()
                    client.exchange(request, 1)
                    latencies[name].append(time.perf_counter() - started)
                    time.sleep(CLIENT_PAUSE_SECONDS)
                if done.is_set():
                    return

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(read_and_write, seed) for seed in range(CLIENTS)]
        try:
            activity()
        finally:
            done.set()
    for finished in clients:
        finished.result()
    return latencies
