"""Long mixed load, from thousands of connections, on data ten times the size of the cache."""

import random
import resource
import time
from contextlib import ExitStack

from bench import report
from bench.resp import Client, Command, encode
from bench.servers import Setup, database

CACHE_BYTES = 128 << 20
CONNECTIONS = 5_000
SECONDS = 20 * 60
CHECKPOINTS = 10
# A steady pace shows whether the server settles, where full speed would show only its limit.
COMMANDS_PER_SECOND = 10_000
BUSY_CONNECTIONS = 20

STRING_BYTES = 1_000
MEMBER_BYTES = 100
# Each of the collections holds this many members.
MEMBERS = 100
KINDS = ["hash", "list", "set", "zset", "stream"]


def run(setup: Setup) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Seven tenths of the data are in strings.
    strings = setup.scaled(7 * CACHE_BYTES // STRING_BYTES)
    groups = setup.scaled(3 * CACHE_BYTES // (len(KINDS) * MEMBERS * MEMBER_BYTES))
    with (
        database(setup, "--cache-size", str(setup.scaled(CACHE_BYTES))) as db,
        ExitStack() as stack,
    ):
        clients = [stack.enter_context(db.connect()) for _ in range(setup.scaled(CONNECTIONS))]
        fill(clients[0], strings, groups)
        cache = report.mebibytes(setup.scaled(CACHE_BYTES))
        title = f"{len(clients):,} connections, a cache of {cache} MiB"
        report.table(title, "minutes", "commands a second", "resident MiB", "peak MiB", "disk MiB")
        seconds = SECONDS * setup.scale / CHECKPOINTS
        for checkpoint in range(CHECKPOINTS + 1):
            rate = f"{drive(clients, strings, groups, seconds):,.0f}" if checkpoint else ""
            sizes = (db.memory_bytes("VmRSS"), db.memory_bytes("VmHWM"), db.disk_bytes())
            report.row(f"{checkpoint * seconds / 60:g}", rate, *map(report.mebibytes, sizes))


def overwrite(n: int) -> Command:
    return ["SET", f"string:{n}", random.randbytes(STRING_BYTES)]


def additions(group: int, n: int) -> list[Command]:
    member = random.randbytes(MEMBER_BYTES)
    return [
        ["HSET", f"hash:{group}", n % MEMBERS, member],
        ["RPUSH", f"list:{group}", member],
        ["SADD", f"set:{group}", member],
        ["ZADD", f"zset:{group}", n, member],
        ["XADD", f"stream:{group}", "MAXLEN", MEMBERS, "*", "field", member],
    ]


def fill(client: Client, strings: int, groups: int) -> None:
    for first in range(0, strings, 500):
        numbers = range(first, min(first + 500, strings))
        client.pipeline([overwrite(n) for n in numbers])
    for group in range(groups):
        client.pipeline([command for n in range(MEMBERS) for command in additions(group, n)])


def mix(strings: int, groups: int) -> list[Command]:
    """Reads, writes, expiry and deletion that leave the data as large as it was."""
    pick = random.randrange
    group, other = pick(groups), pick(groups)
    removals: list[Command] = [
        [name, f"{kind}:{group}"]
        for name, kind in (("LPOP", "list"), ("SPOP", "set"), ("ZPOPMIN", "zset"))
    ]
    return [
        *(["GET", f"string:{pick(strings)}"] for _ in range(12)),
        *(overwrite(pick(strings)) for _ in range(3)),
        ["SET", f"session:{pick(1 << 60)}", random.randbytes(MEMBER_BYTES), "EX", 10],
        ["HGET", f"hash:{other}", pick(MEMBERS)],
        ["LRANGE", f"list:{other}", 0, 4],
        ["ZRANGE", f"zset:{other}", 0, 4, "REV"],
        ["COPY", f"list:{other}", f"copy:{pick(100)}", "REPLACE"] if pick(20) == 0 else ["DBSIZE"],
        ["MULTI"],
        *additions(group, time.time_ns() // 1000),
        *removals,
        ["EXEC"],
    ]


def drive(clients: list[Client], strings: int, groups: int, seconds: float) -> float:
    """Returns the commands a second. Each round goes through other connections."""
    started, commands = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < seconds:
        time.sleep(max(0, commands / COMMANDS_PER_SECOND - elapsed))
        busy = [
            (it, mix(strings, groups))
            for it in random.sample(clients, min(BUSY_CONNECTIONS, len(clients)))
        ]
        for client, batch in busy:
            client.exchange(b"".join(map(encode, batch)), 0)
        for client, batch in busy:
            commands += len(client.exchange(b"", len(batch)))
    return commands / elapsed
