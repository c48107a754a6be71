//! An app and a faulty job write the same keys through two proxies, which are killed now and then.
//! A restore must put each key back as it was before the job first wrote it.

use std::{collections::BTreeMap, thread};

use fastrand::Rng;
use rustix::process::Signal;

use super::{named, restore_from};
use crate::support::*;

const CONFIG: &str = "[undo]\npath = 'undo'\nchanges = '*'\n";
const KEYS: usize = 12;

/// A key's type, and so its commands, follow from the last digit of its name.
const WRITES: [&[&str]; 3] = [
    &[
        "SET # %",
        "APPEND # %",
        "GETSET # %",
        "MULTI;SET # %;EXEC",
        "EVAL \"redis.call('set',KEYS[1],ARGV[1])\" 1 # %",
    ],
    &["HSET # % v", "HSET # f %", "HDEL # f", "EVAL \"redis.call('hdel',ARGV[1],'f')\" 0 #"],
    &["RPUSH # % %", "LTRIM # 1 -1", "LPOP #", "RPUSH # %;LSET # 0 %"],
];
const ANY_TYPE: &[&str] = &[
    "DEL #",
    "PEXPIRE # 0",
    "EXPIREAT # 4102444800",
    "EVAL \"redis.call('del',unpack(KEYS))\" 1 #",
    "EVAL \"redis.call('unlink',ARGV[1])\" 0 #",
];

/// A key's value and whether it expires. `None` if it does not exist.
type State = Option<(String, bool)>;

#[test]
fn a_restore_undoes_whatever_one_sender_did() {
    needs_all_rights();
    for seed in seeds(1) {
        let (server, mut rng) = (Server::start(&[]), Rng::with_seed(seed));
        let start = || Proxy::start(&server, CONFIG, &[]);
        let mut proxies = vec![start(), start()];
        // Each group of keys has two clients on each proxy, and the groups run at once.
        let mut groups: Vec<_> = (0..3).map(|id| (id, rng.fork(), BTreeMap::new())).collect();
        for round in 0..3 {
            let running = &proxies[proxies.len() - 2..];
            thread::scope(|scope| {
                for (id, rng, before) in &mut groups {
                    scope.spawn(|| write(*id, (round, rng), running, &server, before));
                }
            });
            let oldest = proxies.len() - 2;
            proxies[oldest].stop(Signal::KILL);
            proxies.extend((round < 2).then(start));
        }

        let (mut direct, mut expected) = (server.connect(), BTreeMap::new());
        for (id, _, mut before) in groups {
            for key in (0..KEYS).map(|number| name(id, number)) {
                // A key that the job created, or never wrote, stays as it is.
                let state = before.remove(&key).flatten().or_else(|| state(&mut direct, &key));
                expected.insert(key, state);
            }
        }
        let all: Vec<_> = proxies.iter().collect();
        restore_from(&all, &server, "--since 10m --client job --replace --apply").says(0, &[]);
        for (key, expected) in expected {
            assert_eq!(state(&mut direct, &key), expected, "seed {seed}, key {key}");
        }
    }
}

/// `before` gets each key's state ahead of the job's first write that could matter.
fn write(
    group: usize,
    (round, rng): (usize, &mut Rng),
    proxies: &[Proxy],
    server: &Server,
    before: &mut BTreeMap<String, State>,
) {
    let connect = |name| proxies.iter().map(|proxy| named(proxy, name)).collect::<Vec<_>>();
    let (mut apps, mut jobs, mut direct) = (connect("app"), connect("job"), server.connect());
    for _ in 0..60 {
        let number = rng.usize(..KEYS);
        let (key, is_job) = (name(group, number), rng.usize(..6) < round + 1);
        let is_for_any_type = rng.usize(..4) == 0;
        let steps =
            *rng.choice(if is_for_any_type { ANY_TYPE } else { WRITES[number % 3] }).unwrap();
        let now = state(&mut direct, &key);
        let only_deletes = is_for_any_type && !steps.starts_with("EXPIREAT");
        if is_job && !(only_deletes && now.is_none()) {
            before.entry(key.clone()).or_insert(now);
        }
        let lines = steps.replace('#', &key).replace('%', &rng.u16(..).to_string());
        let client = &mut if is_job { &mut jobs } else { &mut apps }[rng.usize(..2)];
        let replies = client.pipeline(&lines.split(';').collect::<Vec<_>>());
        assert!(!replies.iter().any(|reply| reply.starts_with('-')), "{lines}: {replies:?}");
    }
}

fn name(group: usize, number: usize) -> String {
    format!("{group}:{number}:{}", number % 3)
}

fn state(direct: &mut Wire, key: &str) -> State {
    let read = match key.as_bytes()[key.len() - 1] {
        b'0' => format!("GET {key}"),
        b'1' => format!("HGETALL {key}"),
        _ => format!("LRANGE {key} 0 -1"),
    };
    let ttl = direct.integer(&format!("TTL {key}"));
    (ttl != -2).then(|| (direct.call(&read), ttl >= 0))
}
