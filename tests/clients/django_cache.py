"""Django's Redis cache: every operation but clear(), sessions, cached views and a throttle."""

import os

import django
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.http import HttpResponse
from django.test import RequestFactory
from django.views.decorators.cache import cache_page

BACKEND = "django.core.cache.backends.redis.RedisCache"
settings.configure(
    ALLOWED_HOSTS=["testserver"],
    CACHES={"default": {"BACKEND": BACKEND, "LOCATION": os.environ["REDIS_URL"]}},
    SECRET_KEY="only for this test",
)
django.setup()

for n in range(500):
    key = f"product:{n}"
    assert cache.get(key) is None
    assert cache.get_or_set(key, {"id": n}) == {"id": n}
    assert not cache.add(key, "other")
    assert cache.touch(key, 600)
    assert cache.delete(key)

prices = {f"price:{n}": n for n in range(300)}
cache.set_many(prices, timeout=60)
assert cache.get_many(prices) == prices
cache.delete_many(prices)

cache.set("menu", ["home"], timeout=None)
assert cache.incr_version("menu") == 2

# The counters start from 0, so each first INCRBY looks as if it had created its key.
for n in range(300):
    cache.add(f"attempts:{n}", 0, timeout=60)
    assert [cache.incr(f"attempts:{n}") for _ in range(2)] == [1, 2]

for n in range(200):
    session = SessionStore()
    session["user"] = n
    session.save()
    session.cycle_key()
    assert SessionStore(session.session_key)["user"] == n
    session.flush()

rendered = []


@cache_page(60)
def page(request):
    rendered.append(request.path)
    return HttpResponse(request.path)


for n in range(600):
    assert page(RequestFactory().get(f"/page/{n % 300}")).content == f"/page/{n % 300}".encode()
assert len(rendered) == 300
