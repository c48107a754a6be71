//! Random writes, expiries, renames and transactions, run directly and through a policy.

use std::{
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use fastrand::Rng;

use crate::support::*;

const KEYS: [&str; 5] = ["c:a", "c:b", "c:c", "x", "y"];

/// The app's own expiries are longer than any that the policy gives, so they are always known for
/// its own. The model then holds for keys that pass through the prefix too.
const POLICY: &str = "[[ttl]]\nprefix = 'c:'\nttl = '10m'";
const POLICYS: std::ops::RangeInclusive<i64> = 500..=600;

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
fn through_one_proxy_replies_match_and_only_keys_under_the_policy_gain_an_expiry() {
    let (direct, (behind, proxy)) = (Server::start(&[]), start(POLICY));
    let conditions = if direct.is_at_least(7, 0) { CONDITIONS } else { &[] };
    let mut pool = [proxy.connect(), proxy.connect()];
    for seed in seeds(300) {
        let mut run = Run::new(&direct, &behind, seed, "");
        let alphabet = [COMMANDS, conditions, PERSISTS].concat();
        for _ in 0..6 {
            let client = run.rng.usize(..2);
            run.step(&mut pool[client], &alphabet, true);
        }
    }
}

/// A proxy that did not attach a TTL takes it for the app's, so a condition may then see it.
#[test]
fn through_two_proxies_with_restarts_and_other_writers_only_conditions_can_tell() {
    let (direct, behind) = (Server::start(&[]), Server::start(&[]));
    let conditions = if direct.is_at_least(7, 0) { &CONDITIONS[..2] } else { &[] };
    let alphabet = [COMMANDS, conditions, PERSISTS].concat();
    let launch = || Proxy::start(&behind, POLICY, &["--workers", "2"]);
    let mut proxies = [launch(), launch()];
    for round in seeds(8) {
        thread::scope(|scope| {
            for writer in 0..4 {
                let (direct, behind, alphabet, mut pool) =
                    (&direct, &behind, &alphabet, proxies.each_ref().map(Proxy::connect));
                scope.spawn(move || {
                    for seed in (0..8).map(|turn| round * 100 + writer * 10 + turn) {
                        let mut run = Run::new(direct, behind, seed, &format!(":{writer}"));
                        for _ in 0..6 {
                            let client = run.rng.usize(..2);
                            run.step(&mut pool[client], alphabet, false);
                        }
                    }
                });
            }
        });
        proxies[round as usize % 2] = launch();
    }
}

/// One history, on keys of its own.
struct Run {
    model: Wire,
    inspector: Wire,
    rng: Rng,
    seed: u64,
    keys: [String; 5],
    history: Vec<String>,
    now: i64,
}

impl Run {
    fn new(direct: &Server, behind: &Server, seed: u64, suffix: &str) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
        let (model, inspector, keys) =
            (direct.connect(), behind.connect(), KEYS.map(|key| format!("{key}{suffix}:{seed}")));
        Self { model, inspector, rng: Rng::with_seed(seed), seed, keys, history: Vec::new(), now }
    }

    /// Runs a random batch both ways, and compares the keys.
    fn step(&mut self, client: &mut Wire, alphabet: &[&str], is_exact: bool) {
        let lines = batch(&mut self.rng, alphabet, &self.keys, self.now);
        self.history.extend_from_slice(&lines);
        let (found, wanted) = (client.pipeline(&lines), self.model.pipeline(&lines));
        let (seed, history) = (self.seed, &self.history);
        let sees_ttl = |line: &String| {
            line.starts_with("PERSIST") || (line.starts_with("EXPIREAT") && line.ends_with("NX"))
        };
        assert!(
            found == wanted || (!is_exact && history.iter().any(sees_ttl)),
            "seed {seed}: {found:?}, directly {wanted:?}, after {history:?}"
        );
        for key in &self.keys {
            let line = format!("TTL {key}");
            let (wanted, found) = (self.model.integer(&line), self.inspector.integer(&line));
            let is_kept = found == -1 || POLICYS.contains(&found);
            let is_right = match wanted {
                // A counter's TTL is still to come, and PERSIST holds until the next write.
                -1 if key.starts_with("c:") => is_kept,
                ..0 => found == wanted,
                _ if (found - wanted).abs() < 30 => true,
                _ => !is_exact && history.iter().any(sees_ttl),
            };
            assert!(
                is_right,
                "seed {seed}: {key} has TTL {found}, directly {wanted}, after {history:?}"
            );
        }
    }
}

fn batch(rng: &mut Rng, alphabet: &[&str], keys: &[String], now: i64) -> Vec<String> {
    let commands = |rng: &mut Rng, most| {
        (0..rng.usize(1..=most)).map(|_| command(rng, alphabet, keys, now)).collect::<Vec<_>>()
    };
    if rng.bool() {
        return commands(rng, 6);
    }
    let end = if rng.u8(..5) == 0 { "DISCARD" } else { "EXEC" };
    let (before, queued) = (commands(rng, 2), without_guesses(commands(rng, 4)));
    [before, vec!["MULTI".into()], queued, vec![end.into()], commands(rng, 2)].concat()
}

/// Drops each conditional expiry or PERSIST that is queued behind a command that may fail or do nothing. The
/// proxy must send it before that outcome is known, so it cannot be exact.
fn without_guesses(mut queued: Vec<String>) -> Vec<String> {
    const UNCERTAIN: [&str; 8] = ["NX", "XX", "GT", "LT", "RENAME", "COPY", "GET", "STORE"];
    let mut is_certain = true;
    queued.retain(|line| {
        let may_do_nothing = UNCERTAIN.iter().any(|sign| line.contains(sign));
        let is_conditional = may_do_nothing && line.starts_with("EXPIREAT");
        let keeps = is_certain || !(is_conditional || line.starts_with("PERSIST"));
        is_certain &= !may_do_nothing;
        keeps
    });
    queued
}

fn command(rng: &mut Rng, alphabet: &[&str], keys: &[String], now: i64) -> String {
    let words = rng.choice(alphabet).unwrap().split(' ').map(|word| match word {
        "K" | "J" => rng.choice(keys).unwrap().clone(),
        "T" => (now + rng.i64(10..800) * 100).to_string(),
        word => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ")
}
