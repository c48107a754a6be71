// BullMQ: bulk, delayed, prioritised, retried, deduplicated and scheduled jobs, flows and upkeep.

const assert = require("node:assert/strict");
const { FlowProducer, Queue, QueueEvents, Worker } = require("bullmq");

async function handle(job) {
  if (job.name === "flaky" && job.attemptsMade < 2) throw new Error("try again");
  if (job.name === "digest") return Object.values(await job.getChildrenValues()).length;
  await job.updateProgress(50);
  await job.log("half way");
  return job.data.n;
}

async function main() {
  const options = { connection: { url: process.env.REDIS_URL, maxRetriesPerRequest: null } };
  const queue = new Queue("mail", options);
  const events = new QueueEvents("mail", options);
  const flows = new FlowProducer(options);
  const worker = new Worker("mail", handle, { ...options, concurrency: 20 });
  await events.waitUntilReady();
  const result = async (job) => (await job).waitUntilFinished(events, 60_000);

  const bulk = Array.from({ length: 1000 }, (_, n) => ({ name: "send", data: { n } }));
  assert.equal(await result((await queue.addBulk(bulk)).at(-1)), 999);
  assert.equal(await result(queue.add("send", { n: 1 }, { delay: 200 })), 1);
  assert.equal(await result(queue.add("send", { n: 2 }, { priority: 5 })), 2);
  assert.equal(await result(queue.add("flaky", { n: 3 }, { attempts: 3, backoff: 50 })), 3);
  assert.equal(await result(queue.add("send", { n: 4 }, { deduplication: { id: "once" } })), 4);

  const children = [1, 2, 3].map((n) => ({ name: "send", queueName: "mail", data: { n } }));
  const flow = await flows.add({ name: "digest", queueName: "mail", children });
  assert.equal(await result(flow.job), 3);

  await queue.upsertJobScheduler("nightly", { every: 3_600_000 });
  assert.ok(await queue.removeJobScheduler("nightly"));
  assert.equal((await queue.getWorkers()).length, 1);
  assert.equal((await queue.getJobs("completed", 0, 49)).length, 50);
  await queue.pause();
  await queue.resume();
  assert.equal((await queue.clean(0, 500, "completed")).length, 500);

  await worker.close();
  await queue.drain();
  await queue.obliterate();
  await Promise.all([queue, events, flows].map((each) => each.close()));
}

main();
