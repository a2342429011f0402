"""Twelve workloads on the embedded store, beside Kvrocks and Redis."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

from bench import chart, peers, report
from bench.servers import Database, Setup, rutile

ROUNDS = 3
# Requests for each depth of pipeline.
REQUESTS = {1: 30_000, 16: 160_000}
MOST_SECONDS = 8
# So that one collapse of a peer does not decide the mean.
MOST_RATIO = 5

VALUE = "v" * 100
# Reads and pops use what the writes before them have left.
WORKLOADS = {
    "SET": f"SET s:__rand_int__ {VALUE}",
    "GET": "GET s:__rand_int__",
    "INCR, one key": "INCR counter",
    "HSET, small hashes": f"HSET h:__rand_int__ name {VALUE}",
    "HSET, one hash": f"HSET hash f:__rand_int__ {VALUE}",
    "HGETALL, small hashes": "HGETALL h:__rand_int__",
    "SADD, one set": "SADD set m:__rand_int__",
    "LPUSH": f"LPUSH queue {VALUE}",
    "RPOP": "RPOP queue",
    "ZADD, one set": "ZADD board __rand_int__ m:__rand_int__",
    "ZRANGE, top 10": "ZRANGE board 0 9 REV",
    "ZPOPMIN": "ZPOPMIN board",
}
SERVERS: dict[str, Callable[[], AbstractContextManager[Database]]] = {
    "Rutile, fsync": rutile,
    "Kvrocks, no fsync": peers.kvrocks,
    "Redis, fsync": peers.redis,
}


def run(setup: Setup) -> None:
    panels = {}
    for depth, requests in REQUESTS.items():
        size, title = setup.scaled(requests), f"50 clients, pipelines of {depth}"
        panels[title] = measure(
            peers.Load(size, size, depth, most_seconds=MOST_SECONDS * setup.scale)
        )
        show(title, panels[title])
    setup.chart.parent.mkdir(parents=True, exist_ok=True)
    setup.chart.write_text(chart.bars(list(SERVERS), panels, "thousand requests a second"))
    print(f"\nThe chart is in {setup.chart}")


def measure(load: peers.Load) -> dict[str, list[float]]:
    """For each workload, each server's median rate. Servers take turns, on new data each round."""
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for name, start in SERVERS.items():
            with start() as db:
                for workload, command in WORKLOADS.items():
                    rates[workload, name].append(load.measure(db, command.split()).rate)
    return {w: [statistics.median(rates[w, name]) for name in SERVERS] for w in WORKLOADS}


def show(title: str, rates: dict[str, list[float]]) -> None:
    report.table(f"{title}, in requests a second", "workload", *SERVERS, "÷ Kvrocks", "÷ Redis")
    ratios = {w: [own / other for other in others] for w, (own, *others) in rates.items()}
    for workload, each in rates.items():
        report.row(
            workload, *(f"{rate:,.0f}" for rate in each), *(f"{r:.2f}" for r in ratios[workload])
        )
    capped = (
        [min(ratio, MOST_RATIO) for ratio in peer] for peer in zip(*ratios.values(), strict=True)
    )
    means = (f"**{statistics.geometric_mean(peer):.2f}**" for peer in capped)
    report.row("geometric mean", *("" for _ in SERVERS), *means)
