"""Runs a command against a real cluster on loopback, and breaks parts of the cluster meanwhile.

It starts three members of PD and some stores in a temporary folder. The command gets PD's
address in the variable PD, and the first store's folder in TIKV_DIR.

It signals no process but those that it has started, and removes them all at the end. Its exit
status is the command's.

    python3 tests/faults/cluster.py --pd-server PATH --tikv-server PATH --faults all -- \\
        cargo test --test suite isolation::tikv
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
MEMBERS = REPLICAS = 3
START_SECONDS = 120
FAULTS = ("kill-store", "freeze-store", "kill-pd", "freeze-pd")

# Small regions that are never merged, so that little data makes many of them.
PD_CONFIG = """
[schedule]
max-merge-region-size = 0
max-merge-region-keys = 0
"""
STORE_CONFIG = """
server = {{ grpc-concurrency = 1, status-thread-pool-size = 1 }}
raftdb = {{ max-open-files = 1000 }}
coprocessor = {{ region-split-size = "{region_kib}KB", region-max-size = "{max_kib}KB" }}

[storage]
reserve-space = "0MB"
reserve-raft-space = "0MB"
block-cache = {{ capacity = "256MB" }}

# Small, so that little data reaches the lower levels, where most of a large store's is.
[rocksdb]
max-open-files = 1000
max-total-wal-size = "32MB"
defaultcf = {{ write-buffer-size = "8MB", max-bytes-for-level-base = "32MB" }}
writecf = {{ write-buffer-size = "8MB", max-bytes-for-level-base = "32MB" }}

[raftstore]
capacity = "20GB"
pd-heartbeat-tick-interval = "2s"
pd-store-heartbeat-tick-interval = "2s"
split-region-check-tick-interval = "1s"
"""


class ClusterError(Exception):
    pass


def say(text: str) -> None:
    print(f"cluster {time.strftime('%H:%M:%S')}: {text}", file=sys.stderr, flush=True)


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [f"{HOST}:{each.getsockname()[1]}" for each in sockets]


class Node:
    """A server that can be killed and started again on its data."""

    def __init__(self, name: str, folder: Path, argv: Sequence[str | Path]) -> None:
        self.name, self.argv, self.log = name, argv, folder / f"{name}.log"
        self.start()

    def start(self) -> None:
        # gRPC would send even loopback connections through a proxy.
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def check(self) -> None:
        if self.process.poll() is not None:
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])
            raise ClusterError(f"{self.name} has ended by itself. Its log ends:\n{tail}")


class Cluster:
    """The first member of PD is never broken, so its address is all that a client needs."""

    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        self.stack = stack
        self.nodes: dict[str, Node] = {}
        self.store_names: dict[str, str] = {}
        addresses = iter(free_addresses(2 * (MEMBERS + args.stores)))
        members = {f"pd{n + 1}": (next(addresses), next(addresses)) for n in range(MEMBERS)}
        self.pd = members["pd1"][0]

        config = self.write("pd.toml", PD_CONFIG)
        peers = ",".join(f"{name}=http://{peer}" for name, (_, peer) in members.items())
        for name, (client, peer) in members.items():
            urls = ["--client-urls", f"http://{client}", "--peer-urls", f"http://{peer}"]
            options = ["--name", name, "--initial-cluster", peers, "--config", config]
            self.add(name, [args.pd_server, *urls, *options])
        # Tests that bypass Rutile's client do not look for the leader.
        self.wait_for("the first member to lead PD", lambda: self.make_leader("pd1"))

        sizes = {"region_kib": args.region_kib, "max_kib": args.region_kib * 3 // 2}
        config = self.write("tikv.toml", STORE_CONFIG.format(**sizes))
        endpoints = ",".join(client for client, _ in members.values())
        for n in range(args.stores):
            name, address = f"store{n + 1}", next(addresses)
            self.store_names[address] = name
            listen = ["--addr", address, "--status-addr", next(addresses)]
            options = ["--pd-endpoints", endpoints, "--config", config]
            self.add(name, [args.tikv_server, *listen, *options])
        self.wait_for("every region to have three replicas", self.is_replicated)

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text)
        return str(self.folder / name)

    def add(self, name: str, argv: Sequence[str | Path]) -> None:
        self.nodes[name] = Node(name, self.folder, [*argv, "--data-dir", self.folder / name])
        self.stack.callback(self.nodes[name].kill)

    def ask(self, path: str, body: object = None) -> Any:
        """Calls PD's HTTP API. With a body it is a POST."""
        with contextlib.closing(http.client.HTTPConnection(self.pd, timeout=10)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, f"/pd/api/v1/{path}", text)
            response = connection.getresponse()
            answer = response.read()
        if response.status != http.client.OK:
            raise OSError(f"PD answered {path} with {response.status}: {answer!r}")
        return json.loads(answer)

    def pd_leader(self) -> str:
        return str(self.ask("leader").get("name", ""))

    def make_leader(self, name: str) -> bool:
        """Returns whether the member leads PD, and otherwise asks that it should."""
        leader = self.pd_leader()
        if leader not in ("", name):
            self.ask(f"leader/transfer/{name}", {})
        return leader == name

    def is_replicated(self) -> bool:
        def voters(region: Any) -> int:
            return sum(peer.get("role_name") == "Voter" for peer in region["peers"])

        regions = self.ask("regions")["regions"]
        return bool(regions) and all(voters(region) == REPLICAS for region in regions)

    def wait_for(self, what: str, holds: Callable[[], bool]) -> None:
        deadline, obstacle = time.monotonic() + START_SECONDS, ""
        while time.monotonic() < deadline:
            self.check()
            try:
                if holds():
                    return
            except (OSError, http.client.HTTPException) as error:
                obstacle = f": {error}"
            time.sleep(0.2)
        raise ClusterError(f"gave up waiting for {what}{obstacle}")

    def check(self) -> None:
        for node in self.nodes.values():
            node.check()

    def victim(self, fault: str) -> Node:
        """The store that leads the most regions, or PD's leader once it is not the first member."""
        if fault.endswith("store"):
            stores = self.ask("stores")["stores"]
            busiest = max(stores, key=lambda store: store["status"].get("leader_count", 0))
            return self.nodes[self.store_names[busiest["store"]["address"]]]
        name = self.pd_leader()
        if name not in self.nodes or name == "pd1":
            name = "pd2"
            self.wait_for(f"{name} to lead PD", lambda: self.make_leader(name))
        return self.nodes[name]


def ends_within(command: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        command.wait(seconds)
    return command.returncode is not None


def disturb(cluster: Cluster, command: subprocess.Popen[bytes], args: argparse.Namespace) -> None:
    """Strikes one node at a time, with each of the faults in turn, until the command ends."""
    for fault in itertools.cycle(args.faults):
        if ends_within(command, args.calm_seconds):
            return
        cluster.wait_for("PD to answer", lambda: bool(cluster.pd_leader()))
        node = cluster.victim(fault)
        cluster.check()
        say(f"{fault}: {node.name}")
        if fault.startswith("kill"):
            node.kill()
            ends_within(command, args.outage_seconds)
            node.start()
        else:
            node.process.send_signal(signal.SIGSTOP)
            ends_within(command, args.outage_seconds)
            node.process.send_signal(signal.SIGCONT)
        say(f"{node.name} is back")


def faults(text: str) -> list[str]:
    names = list(FAULTS) if text == "all" else text.split(",")
    if not set(names) <= set(FAULTS):
        raise argparse.ArgumentTypeError(f"must be `all`, or some of {','.join(FAULTS)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--pd-server", type=Path, required=True, metavar="PATH")
    add("--tikv-server", type=Path, required=True, metavar="PATH")
    add("--faults", type=faults, default=[], help=f"all, or some of {','.join(FAULTS)} [none]")
    add("--outage-seconds", type=float, default=25, help="longer than an election [25]")
    add("--calm-seconds", type=float, default=10, help="before each fault [10]")
    add("--stores", type=int, choices=range(REPLICAS, 10), default=4, metavar="N", help="[4]")
    add("--shuffle", action="store_true", help="have PD keep moving leaders and replicas")
    add("--region-kib", type=int, default=1024, help="the size at which regions split [1024]")
    add("command", nargs="+", help="after --")
    return parser.parse_args()


def run(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        cluster = Cluster(args, stack)
        if args.shuffle:
            cluster.ask("schedulers", {"name": "shuffle-leader-scheduler"})
            cluster.ask("schedulers", {"name": "shuffle-region-scheduler"})
        say(f"PD is at {cluster.pd}, and the logs are in {cluster.folder}")
        # In a group of its own, so that what it has started can be ended with it.
        env = {**os.environ, "PD": cluster.pd, "TIKV_DIR": str(cluster.folder / "store1")}
        command = subprocess.Popen(args.command, env=env, process_group=0)
        try:
            disturb(cluster, command, args)
            command.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
            command.wait()
        cluster.check()
        with contextlib.suppress(OSError, http.client.HTTPException):
            say(f"it ends with {cluster.ask('regions/count')['count']} regions")
        return command.returncode


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        return run(parse_arguments())
    except (ClusterError, OSError) as error:
        say(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main())
