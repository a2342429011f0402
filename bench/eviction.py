"""The hit rate of a cache that can hold a fifth of its data, beside Redis's."""

import itertools
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from bench import peers, report
from bench.resp import Client
from bench.servers import Setup, new_namespace, rutile, simulator

KEYS = 100_000
REQUESTS_PER_KEY = 10
VALUE = b"v" * 1000
EXPONENT = 0.99
BATCH = 100
# The size is read once in this many batches.
SIZE_INTERVAL = 10
POLICIES = ["allkeys-lru", "allkeys-lfu"]
FRONT_ENDS = 3


@dataclass
class Cache:
    """One server, or the front ends of one database, which take the batches in turn."""

    name: str
    clients: Sequence[Client]
    size_field: str
    limit: int = 0
    hits: int = 0
    sizes: list[int] = field(default_factory=list)

    def size(self) -> int:
        return int(self.clients[0].info("memory")[self.size_field])

    def limit_to(self, keys: int, policy: str) -> None:
        """The limit is the size that this many keys have, by the server's own count."""
        for first in range(0, keys, BATCH):
            numbers = range(first, min(first + BATCH, keys))
            self.clients[0].pipeline([["SET", name(n), VALUE] for n in numbers])
        # A limit has Rutile measure the size now, where INFO could give an earlier reading.
        self.clients[0].call("CONFIG", "SET", "maxmemory", 1 << 50, "maxmemory-policy", policy)
        self.limit = self.size()
        self.clients[0].call("FLUSHALL")
        option = "maxmemory" if self.size_field == "used_memory" else "max-data-size"
        self.clients[0].call("CONFIG", "SET", option, self.limit)

    def serve(self, turn: int, keys: Sequence[str], counts: bool) -> None:
        """Reads the keys, and sets those that are missing."""
        client = self.clients[turn % len(self.clients)]
        values = client.pipeline([["GET", key] for key in keys])
        missing = [key for key, value in zip(keys, values, strict=True) if value is None]
        client.pipeline([["SET", key, VALUE] for key in dict.fromkeys(missing)])
        if counts:
            self.hits += len(keys) - len(missing)
        if turn % SIZE_INTERVAL == 0:
            self.sizes.append(self.size())


def name(number: int) -> str:
    return f"key:{number:09}"


@contextmanager
def caches(setup: Setup) -> Iterator[list[Cache]]:
    with ExitStack() as stack:
        options: list[str] = []
        if setup.on_tikv:
            options = new_namespace(
                os.environ.get("PD") or stack.enter_context(simulator()).address
            )
        count = FRONT_ENDS if setup.on_tikv else 1
        servers = [
            stack.enter_context(rutile("--appendfsync", "no", *options)) for _ in range(count)
        ]
        servers.append(stack.enter_context(peers.redis_in_memory()))
        *own, redis = [stack.enter_context(server.connect()) for server in servers]
        yield [Cache("Rutile", own, "used_memory_dataset"), Cache("Redis", [redis], "used_memory")]


def run(setup: Setup) -> None:
    keys = setup.scaled(KEYS)
    batches = max(2, keys * REQUESTS_PER_KEY // BATCH)
    weights = list(itertools.accumulate(rank**-EXPONENT for rank in range(1, keys + 1)))
    report.table(
        f"{batches * BATCH:,} GETs of {keys:,} keys of {len(VALUE):,} bytes, Zipf {EXPONENT},"
        " with a SET after each miss. The limit is a fifth of the data. The second half counts",
        "policy",
        "server",
        "hit rate",
        "keys held",
        "least size, of the limit",
        "greatest size",
    )
    for policy in POLICIES:
        with caches(setup) as both:
            dice = random.Random(1)
            for cache in both:
                cache.limit_to(max(1, keys // 5), policy)
            # Both get each batch in turn, so that their clocks see the same history.
            for turn in range(batches):
                batch = [name(n) for n in dice.choices(range(keys), cum_weights=weights, k=BATCH)]
                for cache in both:
                    cache.serve(turn, batch, counts=turn >= batches // 2)
            for cache in both:
                report.row(
                    policy,
                    cache.name,
                    f"{cache.hits / ((batches - batches // 2) * BATCH):.1%}",
                    f"{cache.clients[0].call('DBSIZE')!s}",
                    f"{min(cache.sizes[len(cache.sizes) // 2 :]) / cache.limit:.1%}",
                    f"{max(cache.sizes) / cache.limit:.1%}",
                )
