// node-redis: concurrent commands, WATCH, SCAN, a blocking pop, pub/sub and its client-side cache.

const assert = require("node:assert/strict");
const { createClient } = require("redis");

async function main() {
  const url = process.env.REDIS_URL;
  const client = await createClient({ url, name: "profiles" }).connect();
  const ids = Array.from({ length: 1500 }, (_, id) => id);

  await Promise.all(ids.map((id) => client.hSet(`user:${id}`, { name: `user ${id}`, visits: 0 })));
  await Promise.all(ids.map((id) => client.setEx(`session:${id}`, 900, `${id}`)));
  await Promise.all(ids.map((id) => client.zAdd("scores", { score: id, value: `user:${id}` })));
  assert.equal((await client.hGetAll("user:7")).name, "user 7");
  assert.deepEqual(await client.zRange("scores", 0, 1, { REV: true }), ["user:1499", "user:1498"]);

  await client.watch("user:7");
  assert.deepEqual(await client.multi().hIncrBy("user:7", "visits", 1).exec(), [1]);

  let removed = 0;
  for await (const keys of client.scanIterator({ MATCH: "session:*", COUNT: 200 })) {
    if (keys.length > 0) removed += await client.unlink(keys);
  }
  assert.equal(removed, ids.length);

  const other = await client.duplicate().connect();
  const [job] = await Promise.all([other.blPop("emails", 10), client.rPush("emails", "welcome")]);
  assert.equal(job.element, "welcome");

  let deliver;
  const message = new Promise((resolve) => (deliver = resolve));
  await other.subscribe("news", deliver);
  await client.publish("news", "hello");
  assert.equal(await message, "hello");

  const caching = await createClient({ url, RESP: 3, clientSideCache: { ttl: 0 } }).connect();
  await client.set("motd", "old");
  assert.equal(await caching.get("motd"), "old");
  await client.set("motd", "new");
  await caching.ping();
  assert.equal(await caching.get("motd"), "new");

  await Promise.all([client, other, caching].map((each) => each.close()));
}

main();
