"""The false-positive rate of full Bloom filters, and what inserts and lookups cost."""

import time

from bench import report
from bench.resp import Client, ServerError
from bench.servers import Setup, database

ITEMS = 10_000_000
PROBES = 2_000_000
ERROR_RATE = 0.01
BATCH = 1000
SINGLE_CALLS = 2000
# Four layers of 1, 2, 4 and 8 times this share of the items hold them all.
FIRST_LAYER_SHARE = 15


def run(setup: Setup) -> None:
    items, probes = setup.scaled(ITEMS), setup.scaled(PROBES)
    filters: dict[str, list[str | int]] = {
        "reserved for all": [items],
        "reserved for all, NONSCALING": [items, "NONSCALING"],
        "grown to four layers": [-(-items // FIRST_LAYER_SHARE)],
    }
    report.table(
        f"{items:,} items at an error rate of {ERROR_RATE:.0%}, and {probes:,} others looked up",
        "filter",
        "false positives",
        "stored MiB",
        "BF.MADD items/s",
        "BF.MEXISTS items/s",
        "BF.EXISTS median ms",
    )
    with database(setup) as db, db.connect() as client:
        for name, options in filters.items():
            client.call("BF.RESERVE", name, str(ERROR_RATE), *options)
            _, adding = count_ones(client, "BF.MADD", name, "in", items)
            if count_ones(client, "BF.MEXISTS", name, "in", probes)[0] != probes:
                raise ServerError("an item that was added is missing")
            found, probing = count_ones(client, "BF.MEXISTS", name, "out", probes)
            usage = client.call("MEMORY", "USAGE", name)
            report.row(
                name,
                f"{found / probes:.3%}",
                report.mebibytes(usage if isinstance(usage, int) else None),
                f"{items / adding:,.0f}",
                f"{probes / probing:,.0f}",
                report.milliseconds(median_lookup(client, name)),
            )


def count_ones(client: Client, command: str, key: str, kind: str, count: int) -> tuple[int, float]:
    """Sends that many items in batches. Returns how many got the answer 1, and the seconds."""
    ones, began = 0, time.monotonic()
    for first in range(0, count, BATCH):
        batch = (f"{kind}:{n}" for n in range(first, min(first + BATCH, count)))
        answers = client.call(command, key, *batch)
        if not isinstance(answers, list):
            raise ServerError(f"{command} gave {answers!r}")
        ones += answers.count(1)
    return ones, time.monotonic() - began


def median_lookup(client: Client, key: str) -> float:
    times: list[float] = []
    for n in range(SINGLE_CALLS):
        began = time.monotonic()
        client.call("BF.EXISTS", key, f"in:{n}")
        times.append(time.monotonic() - began)
    return report.percentile(times, 50)
