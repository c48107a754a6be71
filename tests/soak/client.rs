//! What the clients send, and what they must get. Each has keys of its own and writes no value
//! twice, so it knows every reply in advance, and one that is stale or another client's shows.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use crate::connection::{Closed, Connection, Endpoint, Step, steps};

pub const CLIENTS: usize = 96;

/// Each client runs one scenario in each period. They start together, so that they compete.
const PERIOD: Duration = Duration::from_millis(400);

/// How many scenarios a connection lasts for.
const LIFETIMES: [u64; 4] = [1, 100, u64::MAX, u64::MAX];

/// The last may not run INFO or CONFIG, and so some of the proxy's internal commands fail.
pub const USERS: [(&str, &str); 3] =
    [("shop", "+@all"), ("billing", "+@all"), ("narrow", "+@all -info -config -slowlog")];

/// What all the clients share.
pub struct Run {
    pub start: Instant,
    pub proxies: [Endpoint; 2],
    /// Goes up when a failover begins and when it ends, so it is odd during one.
    pub phase: AtomicU64,
    pub stop: AtomicBool,
}

pub struct Client<'a> {
    run: &'a Run,
    id: usize,
    random: fastrand::Rng,
    /// Counts the scenarios.
    serial: u64,
    /// The value of this client's counter, which lasts for the whole run.
    count: u64,
    /// The phase in which the server last confirmed `count`.
    counted_in: u64,
}

impl<'a> Client<'a> {
    pub fn new(run: &'a Run, id: usize) -> Self {
        let random = fastrand::Rng::with_seed(id as u64);
        Self { run, id, random, serial: 0, count: 0, counted_in: 0 }
    }

    /// Works until the run stops. Returns how many of its connections a failover closed.
    pub fn work(mut self) -> u64 {
        let mut closed = 0;
        while self.next_period() {
            let phase = self.run.phase.load(Relaxed);
            if let Err(Closed(details)) = self.use_one_connection(phase) {
                assert!(self.has_failed_over(phase), "closed without a failover: {details}");
                closed += 1;
            }
        }
        closed
    }

    fn next_period(&self) -> bool {
        let passed = self.run.start.elapsed().as_nanos() % PERIOD.as_nanos();
        thread::sleep(PERIOD - Duration::from_nanos(passed as u64));
        !self.run.stop.load(Relaxed)
    }

    fn has_failed_over(&self, since: u64) -> bool {
        since % 2 == 1 || self.run.phase.load(Relaxed) != since
    }

    fn use_one_connection(&mut self, phase: u64) -> Result<(), Closed> {
        let connection = &mut self.connect()?;
        for round in 0..LIFETIMES[self.id % LIFETIMES.len()] {
            if round > 0 && !self.next_period() {
                break;
            }
            self.serial += 1;
            self.increment(connection, phase)?;
            self.scenario(connection)?;
        }
        Ok(())
    }

    /// Logs in at either proxy.
    fn connect(&mut self) -> Result<Connection, Closed> {
        let mut connection = Connection::open(&self.run.proxies[self.random.usize(..2)]);
        let (id, user, db) = (self.id, self.user(), self.db());
        let mut login = match self.is_resp3() {
            true => steps!["HELLO 3 AUTH {user} {user}-pw SETNAME soak-{id}" => "%…"],
            false => {
                steps!["AUTH {user} {user}-pw" => "+OK¶", "CLIENT SETNAME soak-{id}" => "+OK¶"]
            }
        };
        login.extend(steps!["SELECT {db}" => "+OK¶"]);
        self.converse(&mut connection, &login)?;
        Ok(connection)
    }

    /// Shows a write that is lost, runs twice or reaches the wrong database. A failover may lose
    /// writes, as it may without a proxy, but can never add one.
    fn increment(&mut self, connection: &mut Connection, phase: u64) -> Result<(), Closed> {
        self.count += 1;
        let reply = connection.call(&format!("INCR count:{}", self.id))?;
        let count = reply.trim_matches([':', '¶']).parse().expect(&reply);
        let may_be_lower = self.counted_in != phase || phase % 2 == 1;
        assert!(
            count == self.count || (may_be_lower && count < self.count),
            "the counter is {count} instead of {}",
            self.count
        );
        (self.count, self.counted_in) = (count, phase);
        Ok(())
    }

    fn scenario(&mut self, connection: &mut Connection) -> Result<(), Closed> {
        let (id, serial, user) = (self.id, self.serial, self.user());
        let key = format!("{id}:{serial}");
        let text = format!("value-{key}");
        let value = bulk(&text);
        let (nil, aborted, map, push) = match self.is_resp3() {
            true => ("_¶", "_¶", "%1¶", ">3¶"),
            false => ("$-1¶", "*-1¶", "*2¶", "*3¶"),
        };
        let steps = match self.random.u32(..100) {
            // Reads and writes, which may take a lane.
            0..14 => (0..self.random.u32(1..8))
                .flat_map(|turn| {
                    let value = bulk(&format!("{text}-{turn}"));
                    steps![
                        "SET plain:{id} {text}-{turn}" => "+OK¶",
                        "GET plain:{id}" => "{value}",
                        "MGET absent:{key} plain:{id}" => "*2¶{nil}{value}",
                    ]
                })
                .collect(),
            // So may a whole transaction.
            14..22 => steps![
                "MULTI" => "+OK¶",
                "SET plain:{id} {text}" => "+QUEUED¶",
                "GET plain:{id}" => "+QUEUED¶",
                "EXEC" => "*2¶+OK¶{value}",
            ],
            // Rules remember recent keys in tables of a fixed size. These fill them within the first
            // minutes, so that any later growth is a leak.
            22..30 => (0..16)
                .flat_map(|turn| {
                    steps![
                        "RPUSH list:{key}:{turn} {text}" => ":1¶",
                        "LPOP list:{key}:{turn}" => "{value}",
                    ]
                })
                .collect(),
            // The connection's state, which must survive the loss of its server connection.
            30..40 => {
                let (name, user) = (bulk(&format!("soak-{id}")), bulk(user));
                steps!["CLIENT GETNAME" => "{name}", "ACL WHOAMI" => "{user}", "GET absent" => "{nil}"]
            }
            // A TTL policy. The hash has its TTL once the write has been answered.
            40..52 => {
                let writes = steps![
                    "SET cache:s:{key} {text}" => "+OK¶",
                    "HSET cache:h:{key} f {text}" => ":1¶",
                    "HGETALL cache:h:{key}" => "{map}$1¶f¶{value}",
                ];
                self.converse(connection, &writes)?;
                steps![
                    "TTL cache:s:{key}" => ":49…",
                    "TTL cache:h:{key}" => ":49…",
                    "DEL cache:s:{key} cache:h:{key}" => ":2¶",
                ]
            }
            // Deletes that undo copies first.
            52..60 => steps![
                "MSET kept:a:{key} {text} kept:b:{key} {text}" => "+OK¶",
                "GETDEL kept:a:{key}" => "{value}",
                "UNLINK kept:a:{key} kept:b:{key}" => ":1¶",
            ],
            60..68 => steps![
                "WATCH plain:{id}" => "+OK¶",
                "MULTI" => "+OK¶",
                "RPUSH list:{key} {text}" => "+QUEUED¶",
                "LPOP list:{key}" => "+QUEUED¶",
                "EXEC" => "*2¶:1¶{value}",
            ],
            // A transaction that another connection's write aborts.
            68..70 => {
                connection.pipeline(&steps!["WATCH plain:{id}" => "+OK¶"])?;
                self.connect()?.pipeline(&steps!["SET plain:{id} {text}" => "+OK¶"])?;
                steps!["MULTI" => "+OK¶", "INCR count:{id}" => "+QUEUED¶", "EXEC" => "{aborted}"]
            }
            70..78 => {
                let script =
                    "redis.call('SET', KEYS[1], ARGV[1]) return redis.call('GET', KEYS[1])";
                let sha = connection.call(&format!("SCRIPT LOAD \"{script}\""))?;
                let sha = sha.strip_prefix("$40¶").expect(&sha).trim_end_matches('¶');
                steps![
                    "EVAL \"{script}\" 1 plain:{id} other" => "$5¶other¶",
                    "EVALSHA {sha} 1 plain:{id} {text}" => "{value}",
                ]
            }
            78..81 => {
                let name = bulk(&format!("found:{key}"));
                steps![
                    "SET found:{key} {text}" => "+OK¶",
                    "KEYS found:{key}*" => "*1¶{name}",
                    "DEL found:{key}" => ":1¶",
                ]
            }
            // Refusals by the proxy and by the server.
            81..86 => steps![
                "FLUSHALL" => "-NOPERM respguard[flush]…",
                "ECHO {text}" => "{value}",
                "LPOP count:{id}" => "-WRONGTYPE…",
            ],
            86..90 => {
                let channel = bulk(&format!("news:{key}"));
                let subscribed = format!("{push}$9¶subscribe¶{channel}:1¶");
                connection.pipeline(&steps!["SUBSCRIBE news:{key}" => "{subscribed}"])?;
                self.connect()?.pipeline(&steps!["PUBLISH news:{key} {text}" => ":1¶"])?;
                connection.expect("PUBLISH", &format!("{push}$7¶message¶{channel}{value}"))?;
                steps!["UNSUBSCRIBE" => "{push}$11¶unsubscribe¶{channel}:0¶"]
            }
            90..94 => {
                let queue = bulk(&format!("jobs:{key}"));
                connection.send(&[format!("BLPOP jobs:{key} 0")])?;
                self.connect()?.pipeline(&steps!["RPUSH jobs:{key} {text}" => ":1¶"])?;
                connection.expect("BLPOP", &format!("*2¶{queue}{value}"))?;
                steps!["EXISTS jobs:{key}" => ":0¶"]
            }
            // A connection that leaves without reading its replies.
            94..97 => {
                let last = ["PING", "MULTI", "SUBSCRIBE unheard", "BLPOP absent 0"];
                let last = last[self.random.usize(..last.len())];
                return self.connect()?.send(&[&format!("GET large:{id}"), last]);
            }
            // A value that outgrows the usual buffers.
            97 => {
                let length = self.random.usize(..400_000);
                let large = bulk(&format!("{}{text}", "\0".repeat(length)));
                let total = length + text.len();
                steps![
                    "UNLINK large:{id}" => ":…",
                    "SETRANGE large:{id} {length} {text}" => ":{total}¶",
                    "GET large:{id}" => "{large}",
                ]
            }
            // One user alone waits, since that keeps all of a user's writes off the lanes.
            _ if user == "billing" => {
                return connection
                    .pipeline(&steps!["SET plain:{id} {text}" => "+OK¶", "WAIT 1 0" => ":1¶"]);
            }
            _ => steps!["PING" => "+PONG¶"],
        };
        self.converse(connection, &steps)
    }

    fn converse(&mut self, connection: &mut Connection, steps: &[Step]) -> Result<(), Closed> {
        if self.random.bool() { connection.pipeline(steps) } else { connection.in_turn(steps) }
    }

    /// Half of the clients have the same user, database and protocol, so that they share lanes.
    fn variant(&self) -> usize {
        self.id.saturating_sub(CLIENTS / 2)
    }

    fn user(&self) -> &'static str {
        USERS[self.variant() % USERS.len()].0
    }

    fn db(&self) -> usize {
        self.variant() / 12 % 3
    }

    fn is_resp3(&self) -> bool {
        self.variant() % 5 > 2
    }
}

fn bulk(text: &str) -> String {
    format!("${}¶{text}¶", text.len())
}
