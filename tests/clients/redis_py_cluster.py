"""Drives the server with redis-py's Cluster and Sentinel clients, while front ends die and join.

Run it from the project's root: `python3 -m tests.clients.redis_py_cluster`. It finds the programs
as `python3 -m bench` does.
"""

# Much of redis-py has no annotations.
# mypy: allow-untyped-calls

import itertools
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from redis import Redis, RedisCluster, RedisError, Sentinel
from redis.exceptions import RedisClusterException

from bench.servers import Database, new_namespace, rutile, simulator

HOST = "127.0.0.1"
PATIENCE_SECONDS = 60
CLUSTER = ("--cluster-enabled", "yes")
CERTIFICATES = Path(__file__).resolve().parent.parent / "certificates"
LIBRARY = "#!lua name=lib\nredis.register_function('echo', function(keys) return keys[1] end)"


@contextmanager
def front_ends(*options: str) -> Iterator[Callable[..., Database]]:
    """Gives a function that starts a further front end of one database on the simulator."""
    with ExitStack() as stack:
        namespace = new_namespace(stack.enter_context(simulator()).address)
        yield lambda *own: stack.enter_context(rutile(*namespace, *options, *own))


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def write(client: Redis | RedisCluster, keys: list[str]) -> None:
    """Sets each key to its name. After an error it tries again, as an application would."""

    def is_acknowledged(key: str) -> bool:
        try:
            return bool(client.set(key, key))
        except (RedisError, RedisClusterException):
            return False

    for key in keys:
        wait_until(key, partial(is_acknowledged, key))


def names(prefix: str) -> list[str]:
    return [f"{prefix}:{n}" for n in range(300)]


def check_keys(client: RedisCluster, keys: list[str]) -> None:
    assert sorted(client.scan_iter(count=50)) == sorted(keys)
    assert sorted(client.keys(target_nodes=RedisCluster.PRIMARIES)) == sorted(keys)
    assert client.dbsize(target_nodes=RedisCluster.PRIMARIES) == len(keys)
    assert client.mget_nonatomic(keys) == keys


def use_every_master(client: RedisCluster) -> None:
    write(client, names("key"))
    check_keys(client, names("key"))
    with client.pipeline() as pipe:
        for key in names("key"):
            pipe.strlen(key)
        assert pipe.execute() == [len(key) for key in names("key")]
    with client.pipeline(transaction=True) as pipe:
        assert pipe.incr("{cart}:a").incr("{cart}:b").execute() == [1, 1]

    digest = client.script_load("return KEYS[1]")
    client.function_load(LIBRARY)
    for key in "abc":
        assert client.evalsha(digest, 1, key) == client.fcall("echo", 1, key) == key
    client.function_delete("lib")

    listener = client.pubsub()
    listener.ssubscribe("news")

    def next_message() -> Any:
        node = client.get_node_from_key("news")
        return listener.get_sharded_message(timeout=PATIENCE_SECONDS, target_node=node)

    assert next_message()["type"] == "ssubscribe"
    assert client.spublish("news", "hello") == 1
    assert next_message()["data"] == "hello"
    listener.close()
    client.flushall()
    check_keys(client, [])


def free_ports() -> Iterator[int]:
    """Ports below those that the system picks, so that nothing takes one before its server does."""
    for port in range(10_000, 32_000):
        with suppress(OSError):
            socket.create_server((HOST, port)).close()
            yield port


def one_shard(protocol: int) -> None:
    with rutile(*CLUSTER) as server:
        client = RedisCluster(HOST, server.port, protocol=protocol, decode_responses=True)
        use_every_master(client)
        client.close()


def three_shards(protocol: int) -> None:
    with front_ends(*CLUSTER, "--requirepass", "secret") as start:
        servers = [start() for _ in range(3)]
        client = RedisCluster(
            HOST, servers[2].port, password="secret", protocol=protocol, decode_responses=True
        )
        assert {node.port for node in client.get_primaries()} == {it.port for it in servers}
        use_every_master(client)

        write(client, names("before"))
        servers[2].process.popen.kill()
        write(client, names("after"))
        assert len(client.get_primaries()) == 2
        survivors = [Redis(HOST, it.port, password="secret") for it in servers[:2]]
        wait_until(
            "both survivors to share out the slots",
            lambda: all(len(it.execute_command("CLUSTER", "SLOTS")) == 2 for it in survivors),
        )
        keys = names("before") + names("after")
        check_keys(client, keys)

        # The client is not told to read the map again.
        newcomer = start()

        def has_learned() -> bool:
            assert [client.get(key) for key in keys] == keys
            return newcomer.port in (node.port for node in client.get_primaries())

        wait_until("the client to learn of the join", has_learned)
        check_keys(client, keys)
        client.close()


def tls_ports(protocol: int) -> None:
    files = {"cert": "plain.crt", "key": "test.key", "ca-cert": "authority.crt"}
    options = [f"--tls-{kind}-file={CERTIFICATES / name}" for kind, name in files.items()]
    with front_ends(*CLUSTER, *options, "--tls-auth-clients", "no") as start:
        ports, free = [], free_ports()
        for _ in range(2):
            plain, secure = next(free), next(free)
            start(f"--port={plain}", f"--tls-port={secure}")
            ports.append((plain, secure))
        for own, ssl in zip(zip(*ports, strict=True), (False, True), strict=True):
            tls: dict[str, Any] = {"ssl": True, "ssl_cert_reqs": "none"} if ssl else {}
            client = RedisCluster(HOST, own[1], protocol=protocol, decode_responses=True, **tls)
            assert {node.port for node in client.get_primaries()} == set(own)
            write(client, names("key"))
            check_keys(client, names("key"))
            client.close()


def sentinel(protocol: int) -> None:
    with front_ends("--sentinel-master-name", "shop") as start:
        servers = [start() for _ in range(3)]
        sentinels = Sentinel([(HOST, it.port) for it in servers], min_other_sentinels=1)
        client = sentinels.master_for("shop", protocol=protocol, decode_responses=True)
        write(client, names("before"))
        assert sentinels.discover_master("shop") == (HOST, servers[0].port)
        servers[0].process.popen.kill()
        write(client, names("after"))
        assert sentinels.discover_master("shop") == (HOST, servers[1].port)
        assert sorted(client.keys()) == sorted(names("before") + names("after"))
        client.close()


def main() -> None:
    for test, protocol in itertools.product((one_shard, three_shards, tls_ports, sentinel), (2, 3)):
        test(protocol)
        print(f"{test.__name__}, RESP{protocol} ... ok")


if __name__ == "__main__":
    main()
