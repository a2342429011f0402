"""What FLUSHALL of a large database costs other clients, and when its space returns."""

import secrets
import time

from bench import report
from bench.resp import Client
from bench.servers import Setup, database

KEYS = 250_000
VALUE_BYTES = 1000
WINDOW_SECONDS = 10
WINDOWS_AFTER = 3
# TiKV frees nothing until the safe point, which trails by 10 minutes, has taken a step of 5.
SPACE_SECONDS = 18 * 60


def run(setup: Setup) -> None:
    keys = setup.scaled(KEYS)
    with database(setup) as db, db.connect() as client:
        empty = db.disk_bytes()
        for first in range(0, keys, 500):
            # Random text, so that it does not vanish in compression.
            values = (secrets.token_urlsafe(VALUE_BYTES * 3 // 4) for _ in range(500))
            client.pipeline([["SET", f"key:{first + n}", value] for n, value in enumerate(values)])
        report.table(
            f"One client's SETs around FLUSHALL of {keys:,} values of {VALUE_BYTES:,} bytes",
            "time",
            "median ms",
            "p99 ms",
        )
        window(client, "before")
        full, began = db.disk_bytes(), time.monotonic()
        client.call("FLUSHALL")
        took = time.monotonic() - began
        for n in range(WINDOWS_AFTER):
            window(client, f"{n * WINDOW_SECONDS} to {(n + 1) * WINDOW_SECONDS} s after")
        print(f"\nFLUSHALL took {took:.2f} s.", flush=True)
        if empty is None or full is None:
            return
        report.table("Disk use", "minutes after", "MiB")
        report.row("before the load", report.mebibytes(empty))
        report.row("0", report.mebibytes(full))
        while (waited := time.monotonic() - began) < SPACE_SECONDS:
            now = db.disk_bytes() or 0
            report.row(f"{waited / 60:.0f}", report.mebibytes(now))
            if now < (empty + full) / 2:
                return
            time.sleep(60)


def window(client: Client, name: str) -> None:
    times: list[float] = []
    end = time.monotonic() + WINDOW_SECONDS
    while (began := time.monotonic()) < end:
        client.call("SET", f"probe:{len(times) % 1000}", "value")
        times.append(time.monotonic() - began)
    report.row(name, *(report.milliseconds(report.percentile(times, it)) for it in (50, 99)))
