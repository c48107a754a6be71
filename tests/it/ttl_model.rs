//! Random writes, expiries, renames and transactions, run directly and through a policy.

use std::time::{SystemTime, UNIX_EPOCH};

use fastrand::Rng;

use crate::support::*;

const KEYS: [&str; 5] = ["c:a", "c:b", "c:c", "x", "y"];

/// The app's own expiries are within a day; the policy's is far beyond.
const POLICY: &str = "[[ttl]]\nprefix = 'c:'\nttl = '100d'";
const DAY: i64 = 86_400;

/// `K` and `J` stand for keys, `T` for a time.
const COMMANDS: &[&str] = &[
    "SET K 1",
    "SET K 1 NX",
    "SET K 1 XX",
    "SET K 1 KEEPTTL",
    "SET K 1 EXAT T",
    "SET K 1 NX EXAT T",
    "GETSET K 1",
    "SETNX K 1",
    "MSET K 1 J 2",
    "INCR K",
    "INCR K",
    "RPUSH K v",
    "LPOP K",
    "LMOVE K J LEFT LEFT",
    "SADD K m",
    "SUNIONSTORE K J",
    "HSET K f v",
    "GET K",
    "DEL K",
    "GETDEL K",
    "EXPIREAT K T",
    "GETEX K EXAT T",
    "RENAME K J",
    "RENAME K J",
    "RENAMENX K J",
    "COPY K J",
    "COPY K J REPLACE",
];
const CONDITIONS: &[&str] = &[
    "EXPIREAT K T NX",
    "EXPIREAT K T NX",
    "EXPIREAT K T XX",
    "EXPIREAT K T GT",
    "EXPIREAT K T LT",
];
const PERSISTS: &[&str] = &["PERSIST K", "GETEX K PERSIST"];

#[test]
fn replies_match_and_only_keys_under_the_policy_gain_an_expiry() {
    let (direct, (behind, proxy)) = (Server::start(&[]), start(POLICY));
    let conditions = if direct.is_at_least(7, 0) { CONDITIONS } else { &[] };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
    let (mut model, mut inspector) = (direct.connect(), behind.connect());
    let mut pool = [proxy.connect(), proxy.connect()];
    for seed in seeds(300) {
        let (mut rng, may_persist) = (Rng::with_seed(seed), seed % 2 == 0);
        let alphabet = [COMMANDS, conditions, if may_persist { PERSISTS } else { &[] }].concat();
        let mut history = vec![format!("DEL {}", KEYS.join(" "))];
        let mut done = 0;
        for _ in 0..6 {
            history.extend(batch(&mut rng, &alphabet, now));
            let lines = &history[std::mem::replace(&mut done, history.len())..];
            assert_eq!(
                pool[rng.usize(..2)].pipeline(lines),
                model.pipeline(lines),
                "seed {seed}: {history:?}"
            );
            for key in KEYS {
                let (wanted, found) = (
                    model.integer(&format!("TTL {key}")),
                    inspector.integer(&format!("TTL {key}")),
                );
                let is_right = match wanted {
                    -1 if key.starts_with("c:") => found > DAY || (may_persist && found == -1),
                    ..0 => found == wanted,
                    _ => (found - wanted).abs() < 30,
                };
                assert!(
                    is_right,
                    "seed {seed}: {key} has TTL {found}, directly {wanted}, after {history:?}"
                );
            }
        }
    }
}

fn batch(rng: &mut Rng, alphabet: &[&str], now: i64) -> Vec<String> {
    let commands = |rng: &mut Rng, most| {
        (0..rng.usize(1..=most)).map(|_| command(rng, alphabet, now)).collect::<Vec<_>>()
    };
    if rng.bool() {
        return commands(rng, 6);
    }
    let end = if rng.u8(..5) == 0 { "DISCARD" } else { "EXEC" };
    let (before, queued) = (commands(rng, 2), without_guesses(commands(rng, 4)));
    [before, vec!["MULTI".into()], queued, vec![end.into()], commands(rng, 2)].concat()
}

/// Drops each conditional expiry that is queued behind a command that may fail or do nothing. The
/// proxy must send it before that outcome is known, so it cannot be exact.
fn without_guesses(mut queued: Vec<String>) -> Vec<String> {
    const UNCERTAIN: [&str; 8] = ["NX", "XX", "GT", "LT", "RENAME", "COPY", "GET", "STORE"];
    let mut is_certain = true;
    queued.retain(|line| {
        let may_do_nothing = UNCERTAIN.iter().any(|sign| line.contains(sign));
        let keeps = is_certain || !(may_do_nothing && line.starts_with("EXPIREAT"));
        is_certain &= !may_do_nothing;
        keeps
    });
    queued
}

fn command(rng: &mut Rng, alphabet: &[&str], now: i64) -> String {
    let words = rng.choice(alphabet).unwrap().split(' ').map(|word| match word {
        "K" | "J" => KEYS[rng.usize(..KEYS.len())].to_owned(),
        "T" => (now + rng.i64(10..800) * 100).to_string(),
        word => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ")
}
