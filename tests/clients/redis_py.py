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


def json_documents(client):
    json = client.json()
    shop = {"name": "Café", "open": True, "items": [{"id": 1, "price": 2.5}], "stock": {"pens": 3}}
    assert json.set("shop", "$", shop)
    assert json.set("shop", "$", {}, nx=True) is None
    assert json.get("shop") == shop
    assert json.get("shop", "$.name", "$..id") == {"$.name": ["Café"], "$..id": [1]}
    assert json.mset([("shop", "$.city", "Oslo"), ("stall", "$", {"city": "Bergen"})])
    assert json.mget(["shop", "stall", "missing"], ".city") == ["Oslo", "Bergen", None]
    assert json.merge("shop", "$.stock", {"pens": None, "ink": 7})
    assert json.objkeys("shop", ".stock") in (["ink"], [b"ink"])
    assert json.objlen("shop", "$.stock") == [1]
    assert json.numincrby("shop", "$.items[?(@.id==1)].price", 1) == [3.5]
    assert json.toggle("shop", "$.open") == [0]
    assert json.strappend("shop", "!", "$.name") == json.strlen("shop", "$.name") == [6]
    assert json.type("shop", "$.items") in ([b"array"], [[b"array"]])
    assert json.resp("shop", ".stock.ink") == 7
    assert json.debug("MEMORY", "shop") > 0

    assert json.arrappend("shop", "$.items", "b", "c") == [3]
    assert json.arrinsert("shop", ".items", 0, "a") == 4
    assert json.arrindex("shop", "$.items", "c") == [3]
    assert json.arrpop("shop", ".items", 1) in ({"id": 1, "price": 3.5}, b'{"id":1,"price":3.5}')
    assert json.arrtrim("shop", "$.items", 1, -1) == json.arrlen("shop", "$.items") == [2]
    assert json.clear("shop", "$.items") == 1
    with json.pipeline() as pipe:
        pipe.delete("shop", "$.stock").get("shop", "$.stock", "$.items")
        assert pipe.execute() == [1, {"$.stock": [], "$.items": [[]]}]
    assert json.forget("shop") == 1
    assert json.get("shop") is None


def bloom_filters(client):
    bloom = client.bf()
    assert bloom.create("seen", 0.0001, 10, expansion=4)
    assert bloom.add("seen", "first") and not bloom.add("seen", "first")
    assert all(bloom.madd("seen", *range(30)))
    assert bloom.exists("seen", 29) and not bloom.exists("seen", "other")
    assert bloom.card("seen") == 31
    assert bloom.insert("fixed", ["a", "a"], capacity=100, error=0.01, noScale=True) == [1, 0]
    info = bloom.info("seen")
    assert (info[b"Capacity"] if isinstance(info, dict) else info.capacity) == 50

    cursor, chunk = bloom.scandump("seen", 0)
    while cursor:
        bloom.loadchunk("copy", cursor, chunk)
        cursor, chunk = bloom.scandump("seen", cursor)
    assert bloom.mexists("copy", "first", 29, "other") == [1, 1, 0]


TESTS = (
    data_and_transactions,
    scripts_and_locks,
    messages_and_streams,
    client_side_cache,
    json_documents,
    bloom_filters,
)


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
