"""What commands cost a cluster, counted at the simulator. Its rates say nothing of TiKV's."""

import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from bench import peers, report
from bench.servers import Database, Setup, new_namespace, rutile, simulator

CLIENTS = 200
REQUESTS = 100_000
KEYS = 100_000
COMMANDS = [
    "SET s:__rand_int__ value",
    "GET s:__rand_int__",
    "HSET h:__rand_int__ field value",
    "INCR n:__rand_int__",
]


def run(setup: Setup) -> None:
    requests = setup.scaled(REQUESTS)
    with simulator("--latency-ms", "1") as cluster:
        options = new_namespace(cluster.address)
        with rutile(*options) as first:
            peers.Load(requests, KEYS, depth=16).measure(first, COMMANDS[0].split())
            title = f"{CLIENTS} clients of one front end, with 1 ms added to each call"
            report.table(
                title,
                "command",
                "regions",
                "calls per command",
                "Raft writes per command",
                "commands a second",
            )
            for command in COMMANDS:
                before = cluster.stats()
                result = peers.Load(requests, KEYS, clients=CLIENTS).measure(first, command.split())
                after = cluster.stats()
                shares = (
                    f"{(after[it] - before[it]) / requests:.2f}" for it in ("calls", "raft_writes")
                )
                report.row(
                    command.split()[0], str(after["regions"]), *shares, f"{result.rate:,.0f}"
                )

            report.table(
                f"{CLIENTS} clients in all", "keys", "front ends", "commands a second", "conflicts"
            )
            report.row("one", "1", *spread([first], requests, "INCR hot"))
            with rutile(*options) as second:
                # A worker's first commit registers it, which conflicts with all others, once.
                spread([first, second], requests // 4, "SET {}:__rand_int__ value")
                report.row("one", "2", *spread([first, second], requests, "INCR hot"))
                report.row(
                    "disjoint", "2", *spread([first, second], requests, "SET {}:__rand_int__ value")
                )

    with simulator("--latency-ms", "2") as cluster, rutile(*new_namespace(cluster.address)) as db:
        report.table(
            "INCR on one key, with 2 ms added to each call", "clients", "commands a second"
        )
        for clients in (1, 50):
            result = peers.Load(setup.scaled(400 * clients), 1, clients=clients).measure(
                db, ["INCR", "hot"]
            )
            report.row(str(clients), f"{result.rate:,.0f}")


def spread(ends: list[Database], requests: int, command: str) -> list[str]:
    """The rate while all front ends are busy, and their conflicts. `{}` stands for a port."""

    def total(section: str, field: str) -> int:
        counts = []
        for end in ends:
            with end.connect() as client:
                counts.append(int(client.info(section)[field]))
        return sum(counts)

    load = peers.Load(requests // len(ends), KEYS, clients=CLIENTS // len(ends))
    conflicts, served = (
        total("storage", "total_commit_conflicts"),
        total("stats", "total_commands_processed"),
    )
    with ThreadPoolExecutor() as pool:
        started = time.monotonic()
        runs = [pool.submit(load.measure, end, command.format(end.port).split()) for end in ends]
        wait(runs, return_when=FIRST_COMPLETED)
        rate = (total("stats", "total_commands_processed") - served) / (time.monotonic() - started)
    for finished in runs:
        finished.result()
    return [f"{rate:,.0f}", str(total("storage", "total_commit_conflicts") - conflicts)]
