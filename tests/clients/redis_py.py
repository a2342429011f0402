"""Drives the server with redis-py, on both stores and under both protocols.

Run it from the project's root: `python3 -m tests.clients.redis_py`. It finds the programs as
`python3 -m bench` does.
"""

import itertools
import time

import redis
from redis.cache import CacheConfig

from bench.servers import Setup, database


def data_and_transactions(client):
    client.hset("cart", mapping={"apples": 2, "pears": 3})
    assert client.hgetall("cart") == {b"apples": b"2", b"pears": b"3"}
    client.zadd("board", {"ann": 1.5, "bob": 2})
    assert tuple(client.zrange("board", 0, 0, desc=True, withscores=True)[0]) == (b"bob", 2.0)
    client.mset({f"key:{n}": n for n in range(300)})
    assert len(set(client.scan_iter("key:*", count=20))) == 300

    with client.pipeline() as pipe:
        pipe.watch("key:1")
        client.incr("key:1")
        pipe.multi()
        pipe.set("key:1", "stale")
        try:
            pipe.execute()
        except redis.WatchError:
            assert client.get("key:1") == b"2"
        else:
            raise AssertionError("the transaction ran although its watched key had changed")


def scripts_and_locks(client):
    double = client.register_script("return redis.call('INCRBY', KEYS[1], ARGV[1]) * 2")
    assert double(keys=["n"], args=[4]) == 8
    client.script_flush()
    assert double(keys=["n"], args=[1]) == 10
    with client.lock("lock", timeout=60):
        assert not client.lock("lock").acquire(blocking=False)
    assert not client.exists("lock")


def messages_and_streams(client):
    with client.pubsub() as listener:
        listener.psubscribe("news.*")
        assert listener.get_message(timeout=60)["type"] == "psubscribe"
        assert client.publish("news.today", "hello") == 1
        assert listener.get_message(timeout=60)["data"] == b"hello"
    client.xgroup_create("jobs", "workers", mkstream=True)
    job = client.xadd("jobs", {"task": "mail"})
    assert client.xreadgroup("workers", "one", {"jobs": ">"}, block=0)
    assert client.xpending("jobs", "workers")["min"] == job
    assert client.xack("jobs", "workers", job) == 1


def client_side_cache(client):
    """The cache needs RESP3, so it has a client of its own, and `client` writes."""
    port = client.get_connection_kwargs()["port"]

    def gets():
        return client.info("commandstats")["cmdstat_get"]["calls"]

    with redis.Redis(
        "127.0.0.1", port, password="secret", protocol=3, cache_config=CacheConfig()
    ) as reader:
        for price in (b"1", b"2", b"3"):
            client.set("price", price)
            deadline = time.monotonic() + 60
            while reader.get("price") != price:
                assert time.monotonic() < deadline, "the cache has stayed stale"
                time.sleep(0.005)
            before = gets()
            assert all(reader.get("price") == price for _ in range(100))
            # A read that raced the write may be invalidated once more.
            assert gets() - before < 10, "the reads were not served from the cache"


TESTS = (data_and_transactions, scripts_and_locks, messages_and_streams, client_side_cache)


def main():
    for on_tikv, protocol in itertools.product([False, True], [2, 3]):
        setup = Setup(on_tikv=on_tikv, scale=1, tikv_dir=None)
        with database(setup, "--requirepass", "secret") as db:
            client = redis.Redis("127.0.0.1", db.port, password="secret", protocol=protocol)
            for test in TESTS:
                test(client)
                print(f"{test.__name__} on {setup.store_name}, RESP{protocol} ... ok")
            client.close()


if __name__ == "__main__":
    main()
