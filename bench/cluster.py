"""Rutile beside other servers of Redis's protocol that run on the same TiKV cluster."""

import random
import secrets
import statistics
from collections.abc import Callable, Sequence

from bench import clients, report
from bench.resp import Command
from bench.servers import Setup, database

CLIENTS = 200
KEYS = 20_000
SECONDS = 5
ROUNDS = 2
VALUE = "v" * 100

Workload = Callable[[], Sequence[Command]]


def workloads(keys: int) -> dict[str, Workload]:
    """The names are new in each run, since a peer's data may be older than that."""
    prefix = secrets.token_hex(4)

    def key(kind: str) -> str:
        return f"{prefix}:{kind}:{random.randrange(keys)}"

    return {
        "SET": lambda: [["SET", key("s"), VALUE]],
        "GET": lambda: [["GET", key("s")]],
        "INCR of one key": lambda: [["INCR", f"{prefix}:hot"]],
        "HSET": lambda: [["HSET", key("h"), random.randrange(10), VALUE]],
        "LPUSH": lambda: [["LPUSH", key("l"), VALUE]],
        "ZADD": lambda: [["ZADD", key("z"), random.randrange(1000), random.randrange(10)]],
        "MULTI of two SETs": lambda: [
            ["MULTI"],
            ["SET", key("s"), VALUE],
            ["SET", key("s"), VALUE],
            ["EXEC"],
        ],
    }


def run(setup: Setup) -> None:
    keys, seconds = setup.scaled(KEYS), SECONDS * setup.scale
    loads = workloads(keys)
    with database(setup) as db:
        ports = {"Rutile": db.port, **dict(setup.peers)}
        # Twice as many SETs as keys leave about one GET in seven without a value.
        for port in ports.values():
            stored = 0
            while stored < 2 * keys:
                tally = clients.run(port, CLIENTS, 1, loads["SET"])
                stored += tally.succeeded + tally.failed

        title = f"{CLIENTS} clients on {keys:,} keys: requests a second that succeed"
        report.table(title, "workload", *ports, "Rutile against the fastest other")
        ratios = []
        for name, load in loads.items():
            rates, errors = dict.fromkeys(ports, 0.0), dict.fromkeys(ports, 0)
            for _ in range(ROUNDS):
                for server, port in ports.items():
                    tally = clients.run(port, CLIENTS, seconds, load)
                    rates[server] += tally.succeeded / seconds / ROUNDS
                    errors[server] += tally.failed
            own, *others = rates.values()
            ratio = own / max(others) if any(others) else None
            ratios += [ratio] if ratio is not None else []
            cells = [
                f"{rates[it]:,.0f}" + (f" ({errors[it]:,} errors)" if errors[it] else "")
                for it in ports
            ]
            report.row(name, *cells, "" if ratio is None else f"{ratio:.2f}")
        if ratios and all(ratios):
            mean = statistics.geometric_mean(ratios)
            report.row("geometric mean", *[""] * len(ports), f"{mean:.2f}")
