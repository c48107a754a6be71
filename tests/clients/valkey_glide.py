"""Valkey GLIDE: tasks that share one connection, batches, a script, SCAN and pub/sub."""

import asyncio
import os
from urllib.parse import urlparse

from glide import (
    Batch,
    ConditionalChange,
    ExpirySet,
    ExpiryType,
    GlideClient,
    GlideClientConfiguration,
    NodeAddress,
    Script,
)

URL = urlparse(os.environ["REDIS_URL"])
TTL = ExpirySet(ExpiryType.SEC, 300)
UNLOCK = Script("return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])")
ITEMS = 300


async def connect():
    address = NodeAddress(URL.hostname, URL.port)
    config = GlideClientConfiguration([address], client_name="shop", request_timeout=30_000)
    return await GlideClient.create(config)


async def serve(client, n):
    absent = ConditionalChange.ONLY_IF_DOES_NOT_EXIST
    assert await client.get(f"item:{n}") is None
    assert await client.set(f"lock:{n}", "token", conditional_set=absent, expiry=TTL) == "OK"
    assert await client.set(f"item:{n}", str(n), expiry=TTL) == "OK"
    assert await client.invoke_script(UNLOCK, keys=[f"lock:{n}"], args=["token"]) == 1
    rate = Batch(is_atomic=True).incr(f"rate:{n}").expire(f"rate:{n}", 60)
    assert await client.exec(rate, raise_on_error=True) == [1, True]


async def count_items(client):
    cursor, items = b"0", set()
    while True:
        cursor, keys = await client.scan(cursor, match="item:*", count=200)
        items.update(keys)
        if cursor == b"0":
            return len(items)


async def main():
    client = await connect()
    await asyncio.gather(*(serve(client, n) for n in range(ITEMS)))
    assert await count_items(client) == ITEMS

    cart = Batch(is_atomic=False).hset("cart:1", {"7": "2"}).expire("cart:1", 60).hgetall("cart:1")
    assert await client.exec(cart, raise_on_error=True) == [1, True, {b"7": b"2"}]

    worker = await connect()
    job, _ = await asyncio.gather(worker.brpop(["jobs"], 20), client.lpush("jobs", ["resize"]))
    assert job == [b"jobs", b"resize"]

    await worker.subscribe({"news"}, 30_000)
    assert await client.publish("sale", "news") == 1
    assert (await worker.get_pubsub_message()).message == b"sale"

    await asyncio.gather(client.close(), worker.close())


asyncio.run(main())
