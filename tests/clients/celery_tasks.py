"""A Celery worker and its client: results, retries, delays, chains, chords and control."""

import os
import subprocess
import sys
from pathlib import Path

from celery import Celery, chain, chord, group

app = Celery("celery_tasks", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])


@app.task(name="add")
def add(a, b):
    return a + b


@app.task(name="total")
def total(numbers):
    return sum(numbers)


@app.task(name="flaky", bind=True, acks_late=True)
def flaky(self):
    if self.request.retries < 2:
        raise self.retry(countdown=0.1)
    return self.request.retries


def work():
    assert add.delay(1, 2).get(timeout=60) == 3
    assert add.apply_async((2, 2), countdown=0.5).get(timeout=60) == 4
    assert flaky.delay().get(timeout=60) == 2
    assert chain(add.s(1, 1), add.s(10))().get(timeout=60) == 12
    assert chord(add.s(n, 0) for n in range(50))(total.s()).get(timeout=60) == 1225
    assert group(add.s(n, 1) for n in range(1200))().get(timeout=120) == list(range(1, 1201))
    assert app.control.ping(timeout=10, limit=1)
    add.delay(0, 0).forget()


if __name__ == "__main__":
    options = ["--concurrency=2", "--task-events", "--loglevel=error"]
    command = [sys.executable, "-m", "celery", "--quiet", "--app=celery_tasks", "worker", *options]
    with subprocess.Popen(command, cwd=Path(__file__).parent) as worker:
        try:
            work()
        finally:
            worker.terminate()
