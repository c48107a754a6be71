"""Threads that share redis-py locks with a timeout, and an optimistic transaction."""

import os
from concurrent.futures import ThreadPoolExecutor

import redis

client = redis.Redis.from_url(os.environ["REDIS_URL"], client_name="accounts")


def deposit(n):
    with client.lock(f"lock:account:{n % 4}", timeout=30, sleep=0.005) as lock:
        balance = int(client.get(f"balance:{n % 4}") or 0)
        assert lock.owned() and lock.extend(5) and lock.reacquire()
        client.set(f"balance:{n % 4}", balance + 1, ex=3600)


def count_visit(pipeline):
    visits = int(pipeline.get("visits") or 0)
    pipeline.multi()
    pipeline.set("visits", visits + 1, ex=3600)


with ThreadPoolExecutor(16) as threads:
    list(threads.map(deposit, range(400)))
    list(threads.map(lambda _: client.transaction(count_visit, "visits"), range(100)))

assert client.mget([f"balance:{n}" for n in range(4)]) == [b"100"] * 4
assert client.get("visits") == b"100"
assert not client.lock("lock:account:0").locked()
