// redigo: a pool that goroutines share, a cache, a rate limiter, a lock, SCAN, a queue and pub/sub.
package main

import (
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	"github.com/gomodule/redigo/redis"
)

const workers, requests = 8, 100

var pool = &redis.Pool{
	MaxIdle:   4,
	MaxActive: workers,
	Wait:      true,
	Dial: func() (redis.Conn, error) {
		return redis.DialURL(os.Getenv("REDIS_URL"),
			redis.DialClientName("shop"), redis.DialReadTimeout(30*time.Second))
	},
	TestOnBorrow: func(conn redis.Conn, _ time.Time) error {
		_, err := conn.Do("PING")
		return err
	},
}

var unlock = redis.NewScript(1,
	"return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])")

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}

func expect(actual, expected any) {
	if actual != expected {
		log.Panicf("%v instead of %v", actual, expected)
	}
}

func serve(id int) {
	conn := pool.Get()
	defer conn.Close()

	item, rate, lock := fmt.Sprint("item:", id), fmt.Sprint("rate:", id), fmt.Sprint("lock:", id)
	_, err := redis.Int(conn.Do("GET", item))
	expect(err, redis.ErrNil)
	expect(must(redis.String(conn.Do("SET", lock, id, "NX", "PX", 30000))), "OK")
	expect(must(redis.String(conn.Do("SET", item, id, "EX", 300))), "OK")
	expect(must(redis.Int(unlock.Do(conn, lock, id))), 1)
	expect(must(redis.Int(conn.Do("GET", item))), id)

	expect(conn.Send("MULTI"), nil)
	expect(conn.Send("INCR", rate), nil)
	expect(conn.Send("EXPIRE", rate, 60), nil)
	expect(fmt.Sprint(must(redis.Ints(conn.Do("EXEC")))), "[1 1]")
}

func countItems(conn redis.Conn) int {
	items := map[string]bool{}
	for cursor := 0; ; {
		var keys []string
		page := must(redis.Values(conn.Do("SCAN", cursor, "MATCH", "item:*", "COUNT", 200)))
		must(redis.Scan(page, &cursor, &keys))
		for _, key := range keys {
			items[key] = true
		}
		if cursor == 0 {
			return len(items)
		}
	}
}

func main() {
	var group sync.WaitGroup
	for worker := 0; worker < workers; worker++ {
		group.Add(1)
		go func(first int) {
			defer group.Done()
			for id := first; id < first+requests; id++ {
				serve(id)
			}
		}(worker * requests)
	}
	group.Wait()

	conn := pool.Get()
	expect(countItems(conn), workers*requests)

	consumer := pool.Get()
	expect(consumer.Send("BRPOP", "jobs", 20), nil)
	expect(consumer.Flush(), nil)
	must(conn.Do("LPUSH", "jobs", "resize"))
	expect(must(redis.Strings(consumer.Receive()))[1], "resize")

	subscriber := redis.PubSubConn{Conn: consumer}
	expect(subscriber.Subscribe("news"), nil)
	expect(subscriber.Receive().(redis.Subscription).Count, 1)
	expect(must(redis.Int(conn.Do("PUBLISH", "news", "sale"))), 1)
	expect(string(subscriber.Receive().(redis.Message).Data), "sale")

	// The pool unsubscribes a connection, and reads up to an ECHO, before it lends it again.
	expect(subscriber.Close(), nil)
	expect(must(redis.Int(pool.Get().Do("GET", "item:7"))), 7)
}
