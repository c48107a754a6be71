//! Where no rule acts, the same bytes get the same answer with and without the proxy.

use fastrand::Rng;

use crate::support::*;

/// Two like servers, one of them behind the proxy.
struct Twins {
    direct: Server,
    behind: Server,
    proxy: Proxy,
}

impl Twins {
    fn start(server_config: &[&str]) -> Self {
        let (direct, behind) = (Server::start(server_config), Server::start(server_config));
        Self { proxy: Proxy::start(&behind, "", &[]), direct, behind }
    }

    #[track_caller]
    fn agree(&self, about: &str, talk: impl Fn(&mut Wire) -> String) {
        let answers = [self.direct.connect_as_app(), self.proxy.connect()]
            .map(|mut wire| without_ids(&talk(&mut wire)));
        assert_eq!(answers[1], answers[0], "proxied, then direct, for {about}");
    }

    /// Sends the commands cut at random points, and compares all that comes back.
    fn agree_on_conversation(&self, lines: &[&str], seed: u64) {
        // The first PING uses up a pending CLIENT REPLY SKIP.
        let bytes = [encode(lines), encode(&["PING", "RESET", "ECHO over"])].concat();
        self.agree(&format!("seed {seed}: {lines:?}"), |wire| {
            let (mut rng, mut rest) = (Rng::with_seed(seed), &bytes[..]);
            while !rest.is_empty() {
                let longest = if seed.is_multiple_of(7) { 30 } else { 1000 };
                wire.write(rest.split_off(..rng.usize(1..=longest).min(rest.len())).unwrap());
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
            wire.until("over\r\n")
        });
    }
}

/// HELLO's reply holds the connection's id.
fn without_ids(answer: &str) -> String {
    let parts =
        answer.split("¶id¶:").map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit()));
    parts.collect::<Vec<_>>().join("¶id¶:")
}

const COUNTED: &[&str] = &[
    "SET a 1",
    "GET a",
    "INCR a",
    "INCR l",
    "GET",
    "MGET a b",
    "DEL a",
    r#"SET "\x00\r\n" "*1\r\n""#,
    r#"GET "\x00\r\n""#,
    "RPUSH l message ch hi",
    "LRANGE l 0 2",
    "BLPOP l none 0.001",
    "LTRIM l 0 9",
    "HSET h f 1",
    "HGETALL h",
    "ZINCRBY z 1.5 m",
    "NOSUCH a b",
    "CONFIG NOSUCH",
    "PING",
    "PING a b",
    "MULTI",
    "MULTI",
    "EXEC",
    "EXEC",
    "EXEC x",
    "DISCARD",
    "DISCARD x",
    "WATCH a",
    "UNWATCH",
    "RESET",
    "CLIENT SETNAME n",
    "CLIENT GETNAME",
    "ASKING",
    "EVAL \"return {ok='QUEUED'}\" 0",
    "EVAL \"return {1,{err='no'},{'subscribe','c',1}}\" 0",
];

/// Kept apart from KEYS, which is refused behind a SELECT that waits in a transaction.
const SELECTS: &[&str] = &["SELECT 1", "SELECT 0", "SELECT 99"];

const STATEFUL: &[&str] = &[
    "HELLO 3",
    "HELLO 2",
    "HELLO 4",
    "AUTH default any",
    "SUBSCRIBE ch ch",
    "SUBSCRIBE",
    "UNSUBSCRIBE",
    "UNSUBSCRIBE x ch",
    "PSUBSCRIBE c*",
    "PUNSUBSCRIBE",
    "SSUBSCRIBE s",
    "SUNSUBSCRIBE",
    "PUBLISH ch hi",
    "CLIENT REPLY SKIP",
    "CLIENT REPLY OFF",
    "CLIENT REPLY ON",
    "CLIENT REPLY ON",
    "CLIENT REPLY MAYBE",
    "CLIENT TRACKING ON",
];

#[test]
fn random_conversations_cut_at_random_points() {
    let twins = Twins::start(&[]);
    for seed in seeds(400) {
        let mut rng = Rng::with_seed(seed);
        let (alphabet, length) = match seed % 4 {
            0 => ([COUNTED, &["KEYS a", "KEYS nothing*"]].concat(), 40),
            1 => ([COUNTED, SELECTS].concat(), 40),
            _ => ([COUNTED, SELECTS, STATEFUL, STATEFUL].concat(), 14),
        };
        let mut lines: Vec<_> = (0..length).map(|_| *rng.choice(&alphabet).unwrap()).collect();
        // Redis 6.2 silences pub/sub frames too, and the proxy does not.
        if !twins.direct.is_at_least(7, 0) && lines.iter().any(|line| line.contains("SUBSCRIBE")) {
            lines.retain(|line| !line.starts_with("CLIENT REPLY"));
        }
        twins.agree_on_conversation(&lines, seed);
    }
}

#[test]
fn counting_resumes_after_subscriptions_and_silence() {
    let twins = Twins::start(&[]);
    for lines in [
        &[
            "SUBSCRIBE a b a",
            "PSUBSCRIBE p",
            "KEYS *",
            "UNSUBSCRIBE a",
            "UNSUBSCRIBE",
            "PUNSUBSCRIBE",
            "UNSUBSCRIBE",
            "KEYS *",
        ][..],
        &["HELLO 3", "SUBSCRIBE a", "PUBLISH a hi", "KEYS *", "HELLO 2", "PING", "RESET", "KEYS *"],
        &["CLIENT REPLY OFF", "GET a", "NOSUCH", "CLIENT REPLY ON", "KEYS *"],
        &[
            "CLIENT REPLY SKIP",
            "CLIENT REPLY SKIP",
            "GET a",
            "KEYS *",
            "CLIENT REPLY OFF",
            "RESET",
            "KEYS *",
        ],
        &["SUBSCRIBE a", "CLIENT REPLY OFF", "UNSUBSCRIBE", "KEYS *"],
    ] {
        twins.agree_on_conversation(lines, 1);
    }
    assert_eq!(twins.behind.calls("keys"), 0);
}

#[test]
fn inline_commands_and_bad_input() {
    let twins = Twins::start(&[]);
    let endless = |start: &str| format!("{start}{}", "1".repeat(200_000));
    let inputs = [
        "SET \"a b\\x41\" 'it\\'s'\nGET \"a bA\"\r\n\r\n  \n*0\r\n*-1\r\nECHO a\"b c\"\n",
        "CLIENT REPLY SKIP\n\nECHO shown\n",
        "$4\r\nPING\r\n",
        "ECHO \"open\nPING\n",
        "*01\r\n",
        "*2147483648\r\n",
        "*1\r\n$-1\r\n",
        "*1\r\n$536870913\r\n",
        "*2\r\n$4\r\nECHO\r\n:1\r\n",
        "*1\r\n\r\n",
        "*2\r\n$4\r\nECHO\r\n$5\r\nhal",
        "QUIT\n*x\r\n",
        "MULTI\nSET lost 1\n",
    ];
    for input in inputs.map(String::from).into_iter().chain([endless(""), endless("*")]) {
        let input = format!("INCR n\n{input}");
        twins.agree(&input[..input.len().min(60)], |wire| {
            _ = std::io::Write::write_all(&mut wire.socket, input.as_bytes());
            wire.half_close().rest()
        });
    }
}

#[test]
fn logins_and_their_limits() {
    let twins = Twins::start(&["requirepass pw", "user reader on >r ~* +get"]);
    let many = format!("EXISTS {}", "k ".repeat(12));
    for lines in [
        &["PING", "AUTH wrong", "AUTH pw", "PING"][..],
        &["HELLO 3", "HELLO 3 AUTH default pw SETNAME me", "CLIENT GETNAME", "RESET", "PING"],
        &["AUTH reader r", "SET a 1", "MULTI", "CLIENT REPLY OFF", "MONITOR", "GET a"],
    ] {
        twins.agree(&format!("{lines:?}"), |wire| {
            lines.iter().map(|line| wire.call(line)).collect()
        });
    }
    twins.agree("a large command behind AUTH", |wire| wire.pipeline(&["AUTH pw", &many]).concat());
    for header in ["*11\r\n", "*2\r\n$3\r\nGET\r\n$16385\r\n"] {
        twins.agree(header, |wire| wire.write(header.as_bytes()).rest());
    }
    // Some servers would drop the reply to a failed login that is not first in its batch.
    let replies =
        twins.proxy.connect().pipeline(&["AUTH pw", "PING", "AUTH reader wrong", "ECHO z"]);
    assert!(replies[2].starts_with("-WRONGPASS") && replies[3] == "$1¶z¶");
}

#[test]
fn a_loader_may_switch_replies_off_before_it_has_had_one() {
    let twins = Twins::start(&[]);
    let large = format!("SET k {}", "v".repeat(500_000));
    twins.agree("a large first write", |wire| {
        wire.send(&["CLIENT REPLY OFF", &large, "CLIENT REPLY ON", "STRLEN k"]).replies(2).concat()
    });
}

#[test]
fn a_client_may_write_everything_before_it_reads() {
    let (_server, proxy) = start("");
    let (mut client, value) = (proxy.connect(), "v".repeat(1000));
    client.write(&encode(&[format!("ECHO {value}")]).repeat(30_000));
    assert!(client.replies(30_000).iter().all(|reply| *reply == format!("$1000¶{value}¶")));
}

#[test]
fn so_may_a_new_client_whose_first_reply_is_large() {
    let (server, proxy) = start("");
    server.call("SETRANGE big 19999999 x");
    let (mut client, set) = (proxy.connect(), format!("SET k {}", "v".repeat(100_000)));
    client.send(&["GET big", "DEL k"]).write(&encode(&[set]).repeat(200));
    assert!((0..202).all(|_| client.frame().is_some()));
}

#[test]
fn a_client_that_has_hung_up_gets_what_follows_a_scripts_error() {
    let (server, proxy) = start("");
    server.call("SETRANGE big 19999999 x");
    let mut client = proxy.connect();
    client.send(&[&format!("EVALSHA {} 0", "f".repeat(40)), "GET big"]);
    assert!(client.reply().starts_with("-NOSCRIPT"));
    assert!(client.half_close().frame().unwrap().len() > 20_000_000);
}

#[test]
fn a_watch_without_a_reply_outlasts_keys() {
    needs_all_rights();
    let (server, proxy) = start("");
    let mut client = proxy.connect();
    assert_eq!(client.send(&["CLIENT REPLY SKIP", "WATCH w", "KEYS none*"]).reply(), "*0¶");
    server.call("SET w theirs");
    assert_eq!(client.pipeline(&["MULTI", "SET w mine", "EXEC"])[2], "*-1¶");
}

#[test]
fn a_large_binary_value_comes_back_whole() {
    let (_server, proxy) = start("");
    let mut value = vec![0; 20 << 20];
    Rng::with_seed(1).fill(&mut value);
    let bulk = [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat();
    let mut client = proxy.connect();
    client.write(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n").write(&bulk).send(&["GET k"]);
    assert_eq!(client.reply(), "+OK¶");
    assert!(client.frame() == Some(bulk));
}

#[test]
fn large_requests_keep_their_place_among_small_ones() {
    let (_server, proxy) = start("");
    let (mut client, mut total) = (proxy.connect(), 0);
    let lengths = [1, 300_000, 2, 70_000, 2_000_000, 3, 17_000];
    let append = |length| {
        format!("*3\r\n$6\r\nAPPEND\r\n$1\r\nk\r\n${length}\r\n{}\r\n", "v".repeat(length))
    };
    client.write(lengths.map(append).concat().as_bytes());
    for length in lengths {
        total += length;
        assert_eq!(client.reply(), format!(":{total}¶"));
    }
}

#[test]
fn a_blocked_client_that_leaves_takes_nothing() {
    let (server, proxy) = start("[[ttl]]\nprefix = 'cache:'\nttl = '1h'");
    for lines in [
        &["BLPOP jobs 0", "SET after 1"][..],
        &["BLPOP jobs 0", "AUTH x", "SET after 1"],
        &["BLMOVE jobs cache:x LEFT LEFT 0"],
    ] {
        let mut client = proxy.connect();
        client.send(lines);
        eventually("it blocks", || server.info("blocked_clients") == "1");
        drop(client);
        eventually("the server drops it", || server.info("blocked_clients") == "0");
        assert_eq!(server.connect().pipeline(&["RPUSH jobs j", "DEL jobs after"]), [":1¶", ":1¶"]);
    }
}

#[test]
fn messages_invalidations_and_monitor_lines_arrive_unasked() {
    needs_all_rights();
    let (server, proxy) = start("");
    let (mut subscriber, mut cacher, mut monitor) =
        (proxy.connect(), proxy.connect(), proxy.connect());
    subscriber.call("SUBSCRIBE news");
    cacher.pipeline(&["HELLO 3", "CLIENT TRACKING ON", "GET k"]);
    cacher.send(&["BLPOP jobs 0"]);
    eventually("it blocks", || server.info("blocked_clients") == "1");
    monitor.call("MONITOR");
    server.connect().pipeline(&["PUBLISH news hi", "SET k v", "RPUSH jobs j"]);
    assert_eq!(subscriber.reply(), "*3¶$7¶message¶$4¶news¶$2¶hi¶");
    assert_eq!(cacher.replies(2), [">2¶$10¶invalidate¶*1¶$1¶k¶", "*2¶$4¶jobs¶$1¶j¶"]);
    // The proxy may have opened spare connections meanwhile.
    let is_greeting = |line: &String| line.ends_with("\"HELLO\"¶") || line.ends_with("\"RESET\"¶");
    let line = std::iter::repeat_with(|| monitor.reply()).find(|line| !is_greeting(line)).unwrap();
    assert!(line.ends_with("\"PUBLISH\" \"news\" \"hi\"¶"), "{line}");
}

#[test]
fn a_replication_stream_is_relayed_raw() {
    needs_all_rights();
    let server = Server::start(&["repl-diskless-sync yes", "repl-diskless-sync-delay 0"]);
    let proxy = Proxy::start(&server, "[rules.server-admin]\naction = 'warn'", &[]);
    let mut replica = proxy.connect();
    replica.pipeline(&["REPLCONF capa eof", "REPLCONF rdb-only 1"]);
    replica.write(b"SYNC\r\n");
    let byte = || {
        let mut byte = [0];
        std::io::Read::read_exact(&mut replica.socket, &mut byte)
            .map(|()| char::from(byte[0]))
            .unwrap()
    };
    let header: String = std::iter::repeat_with(byte)
        .skip_while(|&c| c == '\n')
        .take_while(|&c| c != '\n')
        .collect();
    assert!(replica.until(header.strip_prefix("$EOF:").unwrap().trim_end()).len() > 100);
}

#[test]
fn the_client_closes_when_its_server_connection_does() {
    let (server, proxy) = start("");
    let mut client = proxy.connect();
    let id = client.integer("CLIENT ID");
    assert_eq!(server.call(&format!("CLIENT KILL ID {id}")), ":1¶");
    assert_eq!(client.rest(), "");
}
