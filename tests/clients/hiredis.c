// hiredis: a long pipeline, a binary value, a transaction, a lock, a queue and pub/sub.

#include <assert.h>
#include <hiredis/hiredis.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ITEMS = 1500 };

static const char UNLOCK[] =
    "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])";

static void expect_integer(redisReply *reply, long long expected) {
  assert(reply && reply->type == REDIS_REPLY_INTEGER && reply->integer == expected);
  freeReplyObject(reply);
}

static void expect_text(redisReply *reply, const char *expected) {
  assert(reply && reply->str && strcmp(reply->str, expected) == 0);
  freeReplyObject(reply);
}

static void expect_element(redisReply *reply, size_t index, const char *expected) {
  assert(reply && reply->type == REDIS_REPLY_ARRAY && index < reply->elements);
  assert(strcmp(reply->element[index]->str, expected) == 0);
  freeReplyObject(reply);
}

static redisReply *next_reply(redisContext *redis) {
  void *reply;
  return redisGetReply(redis, &reply) == REDIS_OK ? reply : NULL;
}

static redisContext *open_connection(void) {
  char host[64];
  int port;
  int fields = sscanf(getenv("REDIS_URL"), "redis://%63[^:]:%d", host, &port);
  assert(fields == 2);
  redisContext *redis = redisConnect(host, port);
  assert(redis && !redis->err);
  redisSetTimeout(redis, (struct timeval){.tv_sec = 30});
  expect_text(redisCommand(redis, "CLIENT SETNAME shop"), "OK");
  return redis;
}

static void fill_cache(redisContext *redis) {
  for (int id = 0; id < ITEMS; id++) {
    redisAppendCommand(redis, "SET item:%d %d EX 300", id, id);
  }
  for (int id = 0; id < ITEMS; id++) {
    expect_text(next_reply(redis), "OK");
  }
  expect_element(redisCommand(redis, "MGET item:7 item:8"), 1, "8");

  static const char image[50000] = "\x89PNG\r\n\0\r\n";
  expect_text(redisCommand(redis, "SETEX image:1 300 %b", image, sizeof image), "OK");
  redisReply *reply = redisCommand(redis, "GET image:1");
  assert(reply && reply->len == sizeof image && memcmp(reply->str, image, sizeof image) == 0);
  freeReplyObject(reply);
}

static void check_out(redisContext *redis) {
  expect_text(redisCommand(redis, "SET lock:checkout token NX PX 30000"), "OK");
  expect_text(redisCommand(redis, "WATCH item:7"), "OK");
  expect_text(redisCommand(redis, "MULTI"), "OK");
  expect_text(redisCommand(redis, "SET item:7 sold EX 300"), "QUEUED");
  expect_text(redisCommand(redis, "GET item:7"), "QUEUED");
  expect_element(redisCommand(redis, "EXEC"), 1, "sold");
  expect_integer(redisCommand(redis, "EVAL %s 1 lock:checkout token", UNLOCK), 1);
}

static void notify(redisContext *redis) {
  redisContext *worker = open_connection();
  expect_integer(redisCommand(redis, "LPUSH jobs resize"), 1);
  expect_element(redisCommand(worker, "BRPOP jobs 20"), 1, "resize");
  expect_element(redisCommand(worker, "SUBSCRIBE news"), 0, "subscribe");
  expect_integer(redisCommand(redis, "PUBLISH news sale"), 1);
  expect_element(next_reply(worker), 2, "sale");
  redisFree(worker);
}

int main(void) {
  redisContext *redis = open_connection();
  fill_cache(redis);
  check_out(redis);
  notify(redis);
  redisFree(redis);
}
