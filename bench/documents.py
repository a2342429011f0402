"""One field of a JSON document: in small ones beside Kvrocks, and in large ones beside small."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from bench import peers, report
from bench.resp import ServerError
from bench.servers import Database, Setup, rutile

ROUNDS = 3
# Requests for each depth of pipeline.
REQUESTS = {1: 30_000, 16: 100_000}
LONE_REQUESTS = 3_000
MOST_SECONDS = 6
DOCUMENTS = 1_000
SMALL_BYTES = 1_000
LARGE_BYTES = 10_000_000
# What a member or an element takes as JSON, roughly.
ITEM_BYTES = 50
BRANCHES = 10
OLD, NEW = "o" * 28, json.dumps("n" * 28)
SERVERS = {"Rutile, fsync": rutile, "Kvrocks, no fsync": peers.kvrocks}


@dataclass(frozen=True)
class Document:
    """`__rand_int__` in the path stands for a number below `choices`, of 12 digits."""

    value: object
    path: str
    choices: int

    def text(self) -> str:
        return json.dumps(self.value, separators=(",", ":"))


def flat(items: int) -> Document:
    return Document({f"f{n:012}": OLD for n in range(items)}, "$.f__rand_int__", items)


def array(items: int) -> Document:
    """An index cannot have leading zeros, so it is always the middle one."""
    elements = [{"id": n, "f": OLD} for n in range(items)]
    return Document({"list": elements}, f"$.list[{items // 2}].f", 1)


def nested(items: int) -> Document:
    if items < BRANCHES * BRANCHES:
        return flat(items)
    child = nested(items // BRANCHES)
    value = {f"f{n:012}": child.value for n in range(BRANCHES)}
    return Document(value, child.path.replace("$", "$.f__rand_int__"), BRANCHES)


SHAPES: dict[str, Callable[[int], Document]] = {
    "one object": flat,
    "one array": array,
    "nested objects": nested,
}


def commands(key: str, path: str) -> dict[str, list[str]]:
    return {"JSON.GET": ["JSON.GET", key, path], "JSON.SET": ["JSON.SET", key, path, NEW]}


def run(setup: Setup) -> None:
    beside_kvrocks(setup)
    large_beside_small(setup)


def beside_kvrocks(setup: Setup) -> None:
    """Servers take turns, on new data each round."""
    document, path = flat(SMALL_BYTES // ITEM_BYTES), f"$.f{7:012}"
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        for name, start in SERVERS.items():
            with start() as db:
                keys = [f"doc:{n:012}" for n in range(DOCUMENTS)]
                store(db, keys, document.text(), path)
                for depth, requests in REQUESTS.items():
                    load = peers.Load(
                        setup.scaled(requests), DOCUMENTS, depth, most_seconds=MOST_SECONDS
                    )
                    for workload, command in commands("doc:__rand_int__", path).items():
                        rates[workload, depth, name].append(load.measure(db, command).rate)

    title = f"One field of {len(document.text()):,} bytes of JSON, 50 clients, in requests a second"
    report.table(title, "command", "pipeline", *SERVERS, "÷ Kvrocks")
    for workload, depth in dict.fromkeys(key[:2] for key in rates):
        own, other = (statistics.median(rates[workload, depth, name]) for name in SERVERS)
        report.row(workload, str(depth), f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.2f}")


def large_beside_small(setup: Setup) -> None:
    """One client, so that no request shares its commit with others and hides what it writes."""
    report.table(
        "One field of a large document and of a small one, 1 client, in microseconds a request",
        *("shape", "bytes", "command", "small", "large", "large ÷ small"),
    )
    for shape, make in SHAPES.items():
        sizes = {"small": SMALL_BYTES, "large": max(SMALL_BYTES, setup.scaled(LARGE_BYTES))}
        documents = {key: make(size // ITEM_BYTES) for key, size in sizes.items()}
        costs = defaultdict(list)
        with rutile() as db:
            for key, document in documents.items():
                store(db, [key], document.text(), document.path)
            db.settle()
            for _ in range(ROUNDS):
                for key, document in documents.items():
                    requests = setup.scaled(LONE_REQUESTS)
                    load = peers.Load(requests, document.choices, 1, 1, MOST_SECONDS / ROUNDS)
                    for workload, command in commands(key, document.path).items():
                        costs[workload, key].append(1e6 / load.measure(db, command).rate)
        size = f"{len(documents['large'].text()):,}"
        for workload in dict.fromkeys(key[0] for key in costs):
            small, large = (statistics.median(costs[workload, key]) for key in documents)
            report.row(
                shape, size, workload, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}"
            )


def store(db: Database, keys: list[str], text: str, path: str) -> None:
    """A path that matches nothing would be quick, so it is tried."""
    with db.connect() as client:
        client.pipeline([("JSON.SET", key, "$", text) for key in keys])
        found = client.call("JSON.GET", keys[-1], path.replace("__rand_int__", f"{1:012}"))
        if found != json.dumps([OLD]).encode():
            raise ServerError(f"{path} gave {found!r}")
