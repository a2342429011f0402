"""The command line: chooses a benchmark, a store and a size."""

import argparse
import math
import os
import platform
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from bench import (
    bloom,
    caps,
    cluster,
    cores,
    cpu,
    documents,
    eviction,
    flush,
    large,
    replicas,
    soak,
    space,
    speed,
    tikv,
)
from bench.resp import ServerError
from bench.servers import LaunchError, Setup

BENCHMARKS: dict[str, Callable[[Setup], None]] = {
    "speed": speed.run,
    "cores": cores.run,
    "large": large.run,
    "json": documents.run,
    "cpu": cpu.run,
    "space": space.run,
    "tikv": tikv.run,
    "cluster": cluster.run,
    "flush": flush.run,
    "caps": caps.run,
    "bloom": bloom.run,
    "eviction": eviction.run,
    "replicas": replicas.run,
    "soak": soak.run,
}

ENVIRONMENT = """environment:
  RUTILE_BIN    the server [release/rutile in cargo's target folder]
  TIKV_SIM_BIN  the simulator [release/tikv-sim there]
  PD            host:port of a cluster to use in place of the simulator; the data stays there
  PEERS         where Kvrocks and Redis are installed, with micromamba [~/.cache/rutile/peers]
  TMPDIR        where the embedded store's folder is made
"""


def positive(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError("it must be a number above 0")
    return value


def peer(text: str) -> tuple[str, int]:
    name, _, port = text.rpartition("=")
    if not (name and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError("it must be NAME=PORT")
    return name, int(port)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python3 -m bench",
        description="Starts servers of its own, measures them, and prints Markdown tables.",
        epilog=ENVIRONMENT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("benchmark", choices=BENCHMARKS, nargs="?", default="speed")
    parser.add_argument(
        "--store",
        choices=["embedded", "tikv"],
        default="embedded",
        help="for bloom, caps, eviction, flush, replicas and soak",
    )
    parser.add_argument(
        "--chart", type=Path, default=Path("target/speed.svg"), help="where speed draws its chart"
    )
    parser.add_argument("--scale", type=positive, default=1.0, help="multiplies sizes and times")
    parser.add_argument(
        "--tikv-dir", type=Path, help="a local TiKV's data folder, for measuring disk use"
    )
    parser.add_argument(
        "--peer",
        type=peer,
        action="append",
        default=[],
        metavar="NAME=PORT",
        help="for cluster: a server on loopback that runs on the cluster at PD. It gets test data",
    )
    args = parser.parse_args()
    if args.tikv_dir and not args.tikv_dir.is_dir():
        parser.error(f"{args.tikv_dir} is not a folder")

    # Unwinding is what stops the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    on_tikv = args.store == "tikv" or args.benchmark == "cluster"
    setup = Setup(on_tikv, args.scale, args.tikv_dir, args.chart, args.peer)
    on_either = ("bloom", "caps", "cluster", "eviction", "flush", "replicas", "soak")
    names_store = args.benchmark in on_either
    store = f" on {setup.store_name}" if names_store else ""
    print(f"{args.benchmark}{store} at scale {setup.scale:g}", end=", ")
    print(f"{os.cpu_count()} CPUs, {platform.system()} {platform.machine()}", flush=True)
    try:
        BENCHMARKS[args.benchmark](setup)
    except (LaunchError, ServerError, OSError) as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
