// ioredis: pipelines, a rate limiter, a custom command, SCAN, a consumer group and pub/sub.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const Redis = require("ioredis");

async function main() {
  const redis = new Redis(process.env.REDIS_URL, { connectionName: "shop" });
  const ids = Array.from({ length: 1500 }, (_, id) => id);

  await redis.pipeline(ids.map((id) => ["set", `item:${id}`, id, "EX", 300])).exec();
  assert.deepEqual(await redis.mget("item:7", "item:none"), ["7", null]);
  const scanned = await redis.scanStream({ match: "item:*", count: 200 }).toArray();
  assert.equal(new Set(scanned.flat()).size, ids.length);

  for (const id of ids.slice(0, 300)) {
    const replies = await redis.multi().incr(`rate:${id}`).expire(`rate:${id}`, 60).exec();
    assert.deepEqual(replies.flat(), [null, 1, null, 1]);
  }

  redis.defineCommand("unlock", {
    numberOfKeys: 1,
    lua: "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])",
  });
  for (const token of ["first", "second"]) {
    assert.equal(await redis.set("lock:checkout", token, "PX", 5000, "NX"), "OK");
    assert.equal(await redis.unlock("lock:checkout", token), 1);
  }

  await redis.xgroup("CREATE", "orders", "billing", "$", "MKSTREAM");
  const entry = await redis.xadd("orders", "MAXLEN", "~", 1000, "*", "total", 12);
  await redis.xreadgroup("GROUP", "billing", "one", "BLOCK", 1000, "STREAMS", "orders", ">");
  assert.equal(await redis.xack("orders", "billing", entry), 1);

  const subscriber = redis.duplicate();
  await subscriber.subscribe("news");
  const [message] = await Promise.all([once(subscriber, "message"), redis.publish("news", "sale")]);
  assert.deepEqual(message, ["news", "sale"]);

  await Promise.all([redis.quit(), subscriber.quit()]);
}

main();
