"""How much a second core gives to scripts that compute and write."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from bench import report
from bench.servers import Database, LaunchError, Setup, rutile

CLIENTS = 16
SECONDS = 4
# About 2 ms in a release build. It writes first, so that all of the work falls to a writer.
SCRIPT = """
redis.call('INCR', KEYS[1])
local sum = 0
for i = 1, 150000 do sum = sum + i % 7 end
return redis.call('INCRBY', KEYS[1], sum)
"""


def run(setup: Setup) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise LaunchError("this benchmark needs two cores")
    title = f"A writing script, {CLIENTS} clients, each with a key of its own"
    report.table(title, "cores", "scripts a second", "÷ one core")
    rates = []
    for count in (1, 2):
        with rutile(cores=cores[:count]) as db:
            rates.append(measure(db, SECONDS * setup.scale))
        report.row(str(count), f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}")


def measure(db: Database, seconds: float) -> float:
    started = time.monotonic()

    def client(n: int) -> int:
        calls = 0
        with db.connect() as connection:
            while not calls or time.monotonic() < started + seconds:
                connection.call("EVAL", SCRIPT, 1, f"key:{n}")
                calls += 1
        return calls

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS))) / (time.monotonic() - started)
