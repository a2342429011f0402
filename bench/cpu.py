"""The CPU time of scripts, of an import and of following, beside Redis's for the same work."""

import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from bench import large, peers, report
from bench.servers import Database, Setup, rutile, rutile_program

ROUNDS = 3
SCRIPT_CALLS = 200_000
RATE_LIMITER = """
local count = redis.call('INCR', KEYS[1])
if count == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return count <= tonumber(ARGV[2]) and 1 or 0
"""
STRINGS = 1_000_000
COLLECTIONS = 20_000
FOLLOWED_WRITES = 200_000

Start = Callable[[], AbstractContextManager[Database]]
# The seconds of Rutile and of Redis.
Pair = tuple[float, float]


def run(setup: Setup) -> None:
    title = "CPU seconds of all threads, for the median ratio of three"
    report.table(title, "work", "Rutile", "Redis", "÷ Redis")
    for name, measure in (
        ("a rate-limiting script", limit_rates),
        ("loading an RDB file", load_file),
        ("following a master", follow),
    ):
        pairs = list(measure(setup))
        median = statistics.median_low(ours / theirs for ours, theirs in pairs)
        ours, theirs = next(pair for pair in pairs if pair[0] / pair[1] == median)
        report.row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{median:.2f}")


def limit_rates(setup: Setup) -> Iterator[Pair]:
    def seconds(start: Start) -> float:
        with start() as db, db.connect() as client:
            digest = client.call("SCRIPT", "LOAD", RATE_LIMITER)
            assert isinstance(digest, bytes)
            command = ["EVALSHA", digest.decode(), "1", "user:__rand_int__", "60000", "100"]
            before = db.cpu_seconds()
            peers.Load(setup.scaled(SCRIPT_CALLS), 10_000, 16).measure(db, command)
            return db.cpu_seconds() - before

    return ((seconds(rutile), seconds(peers.redis)) for _ in range(ROUNDS))


def load_file(setup: Setup) -> Iterator[Pair]:
    with peers.redis_in_memory() as source, source.connect() as client:
        large.fill(client, range(setup.scaled(STRINGS)))
        for n in range(setup.scaled(COLLECTIONS)):
            pairs = [word for m in range(10) for word in (str(m), f"member:{n}:{m}")]
            kinds = ("HSET", "ZADD", "RPUSH", "SADD")
            client.pipeline([[kind, f"{kind}:{n}", *pairs] for kind in kinds])
        client.call("SAVE")
        folder = str(source.folder)
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory(prefix="rutile-bench-") as target:
                before = children_seconds()
                file = Path(folder, "dump.rdb")
                program: list[str | Path] = [rutile_program(), "import", file, "--dir", target]
                subprocess.run(program, check=True, capture_output=True)
                ours = children_seconds() - before
            with peers.redis_in_memory("--dir", folder) as db:
                yield ours, db.cpu_seconds()


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def follow(setup: Setup) -> Iterator[Pair]:
    """Redis's replica syncs its append-only file, as Rutile does its log."""

    def seconds(start: Start) -> float:
        with (
            peers.redis_in_memory("--repl-diskless-sync-delay", "0") as master,
            start() as replica,
            master.connect() as leader,
            replica.connect() as client,
        ):
            client.call("REPLICAOF", "127.0.0.1", master.port)
            while client.info("replication")["master_link_status"] != "up":
                time.sleep(0.05)
            before, writes = replica.cpu_seconds(), setup.scaled(FOLLOWED_WRITES)
            for command in (
                ["SET", "string:__rand_int__", large.value().decode()],
                ["HSET", "hash:__rand_int__", "field", "value"],
                ["INCR", "counter:__rand_int__"],
                ["LPUSH", "list", "element"],
                ["ZADD", "board", "__rand_int__", "member:__rand_int__"],
            ):
                peers.Load(writes, writes // 2, 16).measure(master, command)
            leader.call("SET", "last", 1)
            while client.call("GET", "last") is None:
                time.sleep(0.05)
            return replica.cpu_seconds() - before

    return ((seconds(rutile), seconds(peers.redis)) for _ in range(ROUNDS))
