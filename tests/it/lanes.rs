//! Sharing is invisible. Each condition for taking a lane also has a test beside the router.

mod isolation;
mod transactions;
mod wait;

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
};

use fastrand::Rng;

use crate::support::*;

/// Each lane's line of CLIENT LIST.
fn lanes(admin: &mut Wire) -> Vec<String> {
    admin
        .call("CLIENT LIST")
        .lines()
        .filter(|line| line.contains("name=respguard-lane"))
        .map(str::to_owned)
        .collect()
}

/// Two clients take turns at `line` until a lane has carried it.
fn busy_pair(proxy: &Proxy, admin: &mut Wire, login: &str, line: &str) -> [Wire; 2] {
    let mut pair = [proxy.connect(), proxy.connect()];
    pair.iter_mut().for_each(|client| _ = client.call(login));
    eventually(&format!("a lane carries {line}"), || takes_lane(&mut pair, admin, &[line]));
    pair
}

/// The clients take turns at `batch`. Returns whether a lane has carried its last command.
fn takes_lane(pair: &mut [Wire; 2], admin: &mut Wire, batch: &[&str]) -> bool {
    for turn in 0..50 {
        let replies = pair[turn % 2].pipeline(batch);
        assert!(replies.iter().all(|reply| !reply.starts_with('-')), "{replies:?}");
    }
    let last = batch.last().unwrap().split(' ').next().unwrap();
    let carried = format!("cmd={} ", last.to_lowercase());
    lanes(admin).iter().any(|lane| lane.contains(&carried))
}

/// The id in a line of CLIENT LIST.
fn id_in(line: &str) -> &str {
    line.split_once("id=").unwrap().1.split(' ').next().unwrap()
}

/// Returns how many lanes had this text in their line.
fn kill_lanes(admin: &mut Wire, text: &str) -> i64 {
    let doomed = lanes(admin).into_iter().filter(|lane| lane.contains(text));
    doomed.map(|lane| admin.integer(&format!("CLIENT KILL ID {}", id_in(&lane)))).sum()
}

#[test]
fn the_setting_says_what_is_shared() {
    for (share, count) in [("off", 0), ("reads", 1), ("all", 2)] {
        let (server, proxy) = start(&format!("share = '{share}'"));
        let (mut admin, mut pair) = (server.connect(), [proxy.connect(), proxy.connect()]);
        let mut rounds = 0;
        eventually("the lanes are open", || {
            (0..100).for_each(|turn| _ = pair[turn % 2].call(["GET k", "SET k v"][turn / 2 % 2]));
            rounds += 1;
            let open = lanes(&mut admin).len();
            assert!(open <= count, "{share}");
            rounds > 3 && open == count
        });
    }
}

#[test]
fn reads_and_writes_with_small_replies_take_a_lane() {
    let (server, proxy) = start("");
    let (mut admin, mut pair) = (server.connect(), [proxy.connect(), proxy.connect()]);
    let batches: [&[&str]; 6] = [
        &["HGETALL h"],
        &["GET k", "MGET a b"],
        &["SET k v NX EX 60"],
        &["HSET h f v", "EXPIRE h 60"],
        &["LPUSH l x", "DEL l"],
        &["INCR n", "EXISTS n"],
    ];
    for batch in batches {
        eventually(&format!("a lane carries {batch:?}"), || {
            takes_lane(&mut pair, &mut admin, batch)
        });
    }
}

#[test]
fn anything_else_keeps_to_the_clients_own_connection_however_small_its_replies_have_been() {
    let (server, proxy) = start("");
    let (mut admin, mut pair) = (server.connect(), [proxy.connect(), proxy.connect()]);
    let batches: [&[&str]; 9] = [
        &["EVAL \"return 1\" 0"],
        &["MULTI", "DEL none", "EXEC"],
        &["LPOP none"],
        &["SPOP none"],
        &["GETDEL none"],
        &["GETEX none"],
        &["GETSET k v"],
        &["SET k v GET"],
        &["SET k v", "MGET k"],
    ];
    for batch in batches {
        for line in ["GET k", "DEL none"] {
            eventually("a lane is open", || takes_lane(&mut pair, &mut admin, &[line]));
        }
        assert!(!(0..2).any(|_| takes_lane(&mut pair, &mut admin, batch)), "{batch:?}");
    }
}

#[test]
fn a_user_without_dangerous_commands_has_both_lanes_on_a_server_without_config() {
    // This test takes the rights away itself, and CONFIG cannot be renamed twice.
    needs_all_rights();
    let server =
        Server::start(&["user app on >a ~* +@all -@dangerous", "rename-command CONFIG ''"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    // Redis 6.2 counts all of CLIENT as dangerous.
    if !server.is_at_least(7, 0) {
        admin.call("ACL SETUSER app +client|info +client|setname");
    }
    for line in ["GET k", "SET k v"] {
        busy_pair(&proxy, &mut admin, "AUTH app a", line);
    }
    assert_eq!(admin.call("ACL LOG"), "*0¶");
}

#[test]
fn a_password_set_while_lanes_are_open_keeps_new_clients_out() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    let [mut old, mut reset] = busy_pair(&proxy, &mut admin, "PING", "GET k");
    admin.call("CONFIG SET requirepass pw");
    let mut stranger = proxy.connect();
    reset.call("RESET");
    for _ in 0..50 {
        assert_eq!(old.call("GET k"), "$-1¶");
        assert!(
            stranger.call("GET k").starts_with("-NOAUTH")
                && reset.call("GET k").starts_with("-NOAUTH")
        );
    }
}

#[test]
fn a_revoked_permission_applies_at_once() {
    let server = Server::start(&["user app on >a ~* +@all"]);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    let mut pair = busy_pair(&proxy, &mut admin, "AUTH app a", "GET k");
    eventually("the lane has the user", || {
        (0..50).for_each(|turn| _ = pair[turn % 2].call("GET k"));
        lanes(&mut admin).iter().any(|lane| lane.contains("user=app"))
    });
    let client = &mut pair[0];
    admin.call("ACL SETUSER app -get");
    assert!(client.call("GET k").starts_with("-NOPERM"));
    admin.call("ACL DELUSER app");
    assert_eq!(client.try_call("EXISTS k"), None);
}

#[test]
fn a_user_who_cannot_have_a_lane_notices_nothing() {
    let server = Server::start(&["user app on >a ~* +get"]);
    let proxy = Proxy::start(&server, "", &[]);
    let mut pair = [proxy.connect(), proxy.connect()];
    pair.iter_mut().for_each(|client| _ = client.call("AUTH app a"));
    eventually("the proxy has tried", || {
        (0..100).for_each(|turn| assert_eq!(pair[turn % 2].call("GET k"), "$-1¶"));
        proxy.log().contains("no shared lane for user")
    });
}

#[test]
fn a_client_that_never_reads_delays_nobody() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    admin.call("SETRANGE big 1000000 x");
    let [mut hoarder, mut other] = busy_pair(&proxy, &mut admin, "PING", "GET k");
    hoarder.send(&["GET big"; 50]).send(&["GET big"; 50]);
    (0..2000).for_each(|turn| assert_eq!(other.call(&format!("GET k{turn}")), "$-1¶"));
    assert!((0..100).all(|_| hoarder.frame().unwrap().len() == 1_000_013));
}

#[test]
fn an_idle_lane_closes() {
    let (server, proxy) = start("");
    let mut admin = server.connect();
    let [mut client, _other] = busy_pair(&proxy, &mut admin, "PING", "GET k");
    eventually("the lane is gone", || lanes(&mut admin).is_empty());
    assert_eq!(client.call("GET k"), "$-1¶");
}

/// A client whose every value names it, its user and its database.
struct Actor {
    wire: Wire,
    token: String,
    user: &'static str,
    version: u32,
}

impl Actor {
    fn join(proxy: &Proxy, rng: &mut Rng) -> Self {
        static JOINED: AtomicU32 = AtomicU32::new(0);
        let (user, db, protocol) =
            (if rng.bool() { "ann" } else { "bob" }, rng.u8(..2), rng.u8(2..=3));
        let (mut wire, token) =
            (proxy.connect(), format!("{user}:{db}:{}", JOINED.fetch_add(1, Relaxed)));
        wire.pipeline(&[
            format!("HELLO {protocol} AUTH {user} pw"),
            format!("SELECT {db}"),
            format!("SET {token} {token}/0"),
        ]);
        Self { wire, token, user, version: 0 }
    }

    /// Sends a random batch, and returns what the replies must end with.
    fn act(&mut self, rng: &mut Rng) -> Vec<String> {
        let (token, mut script) = (&self.token, Vec::new());
        for _ in 0..rng.usize(1..=3) {
            let choice = rng.u8(..40);
            self.version += u32::from(choice < 4);
            let (value, get) = (format!("{token}/{}", self.version), format!("GET {token}"));
            let (set, seen) = (format!("SET {token} {value}"), format!("¶{value}¶"));
            let foreign = if self.user == "ann" { "GET bob:" } else { "GET ann:" };
            let steps: &[(&str, &str)] = match choice {
                0..3 => &[(&set, "+OK¶")],
                3 => &[("MULTI", "+OK¶"), (&set, "+QUEUED¶"), (&get, "+QUEUED¶"), ("EXEC", &seen)],
                4 => &[
                    (&format!("RPUSH {token}:q {value}"), ":1¶"),
                    (&format!("BLPOP {token}:q 0"), &seen),
                ],
                5 => &[(foreign, "-NOPERM")],
                _ => &[(&get, &seen)],
            };
            script.extend(steps.iter().map(|&(line, reply)| (line.to_owned(), reply.to_owned())));
        }
        let (lines, replies): (Vec<_>, _) = script.into_iter().unzip();
        _ = std::io::Write::write_all(&mut self.wire.socket, &encode(&lines));
        replies
    }

    /// Returns false if the connection closed, which a killed lane may cause.
    fn check(&mut self, expected: &[String]) -> bool {
        expected.iter().all(|wanted| {
            let reply = self.wire.frame().map(|frame| show(&frame));
            assert!(
                reply.iter().all(|reply| reply.contains(wanted)),
                "{} wanted {wanted} and got {reply:?}",
                self.token
            );
            reply.is_some()
        })
    }
}

#[test]
fn hundreds_of_clients_each_get_their_own_replies_while_lanes_are_killed() {
    for share in ["reads", "all"] {
        let server =
            Server::start(&["user ann on >pw ~ann:* +@all", "user bob on >pw ~bob:* +@all"]);
        let proxy = Proxy::start(&server, &format!("share = '{share}'"), &["--workers", "2"]);
        let over = AtomicBool::new(false);
        let crowd = |seed| {
            let mut rng = Rng::with_seed(seed);
            let mut actors: Vec<_> = (0..100).map(|_| Actor::join(&proxy, &mut rng)).collect();
            for _ in (0..).take_while(|&round| round < 20 || !over.load(Relaxed)) {
                let expected: Vec<_> = actors.iter_mut().map(|actor| actor.act(&mut rng)).collect();
                for (actor, expected) in actors.iter_mut().zip(expected) {
                    let walks_out = rng.u8(..100) == 0;
                    if walks_out || !actor.check(&expected) {
                        *actor = Actor::join(&proxy, &mut rng);
                    }
                }
            }
        };
        thread::scope(|scope| {
            let crowds = [1, 2, 3].map(|seed| scope.spawn(move || crowd(seed)));
            let (_stop, mut admin, mut killed) = (SetOnDrop(&over), server.connect(), 0);
            counts_up_to(20, "a lane is killed", || {
                thread::sleep(std::time::Duration::from_millis(20));
                killed += kill_lanes(&mut admin, "") as u64;
                if crowds.iter().any(|crowd| crowd.is_finished()) { 20 } else { killed }
            });
        });
    }
}
