//! What the clients send, and what they must get. Each has keys of its own and writes no value
//! twice, so it knows every reply in advance, and one that is stale or another client's shows.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use parking_lot::RwLock;

use crate::{
    PROXIES,
    connection::{Closed, Connection, Endpoint, Step, steps},
    user::{APP, BILLING, USERS, User},
};

pub const CLIENTS: usize = 48 * PROXIES;

/// Each client runs one scenario in each period. They start together, so that they compete.
const PERIOD: Duration = Duration::from_millis(50);

/// How many scenarios a connection lasts for.
const LIFETIMES: [u64; 4] = [10, 1000, u64::MAX, u64::MAX];

/// What all the clients share.
pub struct Run {
    pub start: Instant,
    pub proxies: [Endpoint; PROXIES],
    /// Goes up when a failover begins and when it ends, so it is odd during one.
    pub failovers: AtomicU64,
    /// The same for CLIENT KILL.
    pub kills: AtomicU64,
    /// How often the password has changed. A client holds the lock while it logs in.
    pub rotations: RwLock<u64>,
    pub stop: AtomicBool,
}

pub struct Client<'a> {
    run: &'a Run,
    id: usize,
    random: fastrand::Rng,
    /// Counts the scenarios.
    serial: u64,
    /// What the server last said of this client's counter, which lasts for the whole run.
    count: u64,
    /// How many increments have been sent since then.
    unanswered: u64,
    /// The value of `Run::failovers` when the server last confirmed `count`.
    counted_in: u64,
    /// The value of `Run::kills` before the last scenario that succeeded.
    kills_survived: u64,
}

impl<'a> Client<'a> {
    pub fn new(run: &'a Run, id: usize) -> Self {
        let random = fastrand::Rng::with_seed(id as u64);
        Self {
            run,
            id,
            random,
            serial: 0,
            count: 0,
            unanswered: 0,
            counted_in: 0,
            kills_survived: 0,
        }
    }

    /// Works until the run stops. Returns how many of its connections were closed.
    pub fn work(mut self) -> u64 {
        let mut closed = 0;
        while self.next_period() {
            let (failovers, password) = (self.run.failovers.load(Relaxed), self.password());
            self.kills_survived = self.run.kills.load(Relaxed);
            if let Err(Closed(details)) = self.use_one_connection(failovers) {
                // A kill can hit any user, whose server connection may just have been another's.
                let has_cause = has_happened(&self.run.failovers, failovers)
                    || has_happened(&self.run.kills, self.kills_survived)
                    || self.password() != password;
                assert!(has_cause, "closed without a cause: {details}");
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

    fn use_one_connection(&mut self, failovers: u64) -> Result<(), Closed> {
        let connection = &mut self.connect()?;
        for round in 0..LIFETIMES[self.id % LIFETIMES.len()] {
            if round > 0 && !self.next_period() {
                break;
            }
            self.serial += 1;
            let kills = self.run.kills.load(Relaxed);
            self.increment(connection, failovers)?;
            self.scenario(connection)?;
            self.kills_survived = kills;
        }
        Ok(())
    }

    /// Logs in at any proxy.
    fn connect(&mut self) -> Result<Connection, Closed> {
        let mut connection = Connection::open(&self.run.proxies[self.random.usize(..PROXIES)]);
        let (id, user, db) = (self.id, self.user().name, self.db());
        let rotations = self.run.rotations.read();
        let password = self.user().password(*rotations);
        let mut login = match self.is_resp3() {
            true => steps!["HELLO 3 AUTH {user} {password} SETNAME soak-{id}" => "%…"],
            false => {
                steps!["AUTH {user} {password}" => "+OK¶", "CLIENT SETNAME soak-{id}" => "+OK¶"]
            }
        };
        login.extend(steps!["SELECT {db}" => "+OK¶"]);
        self.converse(&mut connection, &login)?;
        Ok(connection)
    }

    /// Shows a write that is lost, runs twice or reaches the wrong database. A failover may lose
    /// writes, as it may without a proxy, but can never add one. A kill loses no answered write.
    fn increment(&mut self, connection: &mut Connection, failovers: u64) -> Result<(), Closed> {
        self.unanswered += 1;
        let reply = connection.call(&format!("INCR count:{}", self.id))?;
        let count = reply.trim_matches([':', '¶']).parse().expect(&reply);
        let may_have_lost = has_happened(&self.run.failovers, self.counted_in);
        let possible =
            if may_have_lost { 1 } else { self.count + 1 }..=self.count + self.unanswered;
        assert!(possible.contains(&count), "the counter is {count} instead of {possible:?}");
        (self.count, self.unanswered, self.counted_in) = (count, 0, failovers);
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
                let (name, user) = (bulk(&format!("soak-{id}")), bulk(user.name));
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
            52..57 => steps![
                "MSET kept:a:{key} {text} kept:b:{key} {text}" => "+OK¶",
                "GETDEL kept:a:{key}" => "{value}",
                "UNLINK kept:a:{key} kept:b:{key}" => ":1¶",
            ],
            // Other writes that it copies first, once in each of its periods.
            57..60 => {
                let (length, longer) = (text.len() + 1, bulk(&format!("{text}+")));
                steps![
                    "SET cart:{id} {text}" => "+OK¶",
                    "APPEND cart:{id} +" => ":{length}¶",
                    "GET cart:{id}" => "{longer}",
                ]
            }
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
            78..81 if user == APP => steps!["KEYS found:{key}*" => "-NOPERM…"],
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
                let receivers = self.connect()?.call(&format!("PUBLISH news:{key} {text}"))?;
                connection.expect("PUBLISH", &format!("{push}$7¶message¶{channel}{value}"))?;
                // Only now is it certain that the subscriber had not been killed.
                assert_eq!(receivers, ":1¶");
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
            _ if user == BILLING => {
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

    fn user(&self) -> User {
        USERS[self.variant() / LIFETIMES.len() % USERS.len()]
    }

    fn password(&self) -> String {
        self.user().password(*self.run.rotations.read())
    }

    fn db(&self) -> usize {
        self.variant() / 16 % 3
    }

    fn is_resp3(&self) -> bool {
        self.variant() % 5 > 2
    }
}

/// Whether an event that `counter` counts was under way when it read `since`, or has begun since.
fn has_happened(counter: &AtomicU64, since: u64) -> bool {
    since % 2 == 1 || counter.load(Relaxed) != since
}

fn bulk(text: &str) -> String {
    format!("${}¶{text}¶", text.len())
}
