//! What is measured, and who takes part. A peer that cannot do a scenario is left out of it.

use crate::contender::Contender::{self, *};
use crate::traffic::{Operation, Traffic};
use crate::wire::Batch;

pub const DEPTHS: [usize; 3] = [1, 16, 128];

pub struct Scenario {
    pub name: String,
    pub about: String,
    pub work: Work,
    pub contenders: Vec<Contender>,
}

#[derive(Clone, Copy)]
pub enum Work {
    /// Each client sends a batch, awaits the replies and sends the next.
    Steady(Traffic),
    /// Each client sends this many batches a second, however long the replies take.
    Paced(Traffic, u32),
    /// One client at a time connects, sends a batch and leaves.
    Reconnect(Traffic),
    /// All clients connect, and each then sends this many batches, as after a deploy.
    Crowd(Traffic, usize),
    /// Each client sends one batch and falls silent.
    Idle(Traffic),
    FanOut {
        subscribers: usize,
    },
    ListKeys {
        keys: usize,
    },
}

impl Work {
    pub fn has_large_messages(self) -> bool {
        match self {
            Self::Steady(traffic) | Self::Reconnect(traffic) | Self::Idle(traffic) => {
                traffic.value_bytes >= 1024 || matches!(traffic.operation, Operation::Range { .. })
            }
            Self::Paced(..) | Self::Crowd(..) | Self::FanOut { .. } => false,
            Self::ListKeys { .. } => true,
        }
    }

    pub fn logs_in(self) -> bool {
        matches!(self, Self::Reconnect(traffic) if traffic.logs_in)
    }

    /// What shows that a server or a proxy is ready.
    pub fn greeting(self) -> Vec<Batch> {
        let login = if let Self::Reconnect(traffic) = self { traffic.login() } else { Vec::new() };
        [login, vec![Batch::of(&["GET", "absent"], "$-1\r\n")]].concat()
    }
}

pub fn all() -> Vec<Scenario> {
    [deployed(), by_depth(), patterns(), sizes(), guardrails(), footprint()]
        .into_iter()
        .flatten()
        .collect()
}

const ALL: &[Contender] = &[Direct, Twemproxy, Predixy, Haproxy, Respguard];
/// twemproxy has no transactions, pub/sub or SELECT.
const STATEFUL: &[Contender] = &[Direct, Predixy, Haproxy, Respguard];

const GET: Traffic = Traffic::of(Operation::Get);
const SET: Traffic = Traffic::of(Operation::Set);

/// Over 100,000 keys, so that what the proxy remembers of them does not fit in the processor's cache.
fn deployed() -> Vec<Scenario> {
    let contenders = &[Direct, Predixy, Respguard, FewRights, OnePolicy, Deployed];
    let wide = |operation, depth| Traffic { keys: 100_000, depth, ..Traffic::of(operation) };
    let crowd = |batches| {
        let (name, traffic) = (format!("crowd-{batches}"), Traffic { clients: 2_000, ..SET });
        let about = format!("{traffic}; they connect, and then each sends {batches} commands");
        scenario(&name, about, Work::Crowd(traffic, batches), &[Direct, Predixy, Respguard])
    };
    vec![
        steady("deployed-get-1", wide(Operation::Get, 1), contenders),
        steady("deployed-get-16", wide(Operation::Get, 16), contenders),
        steady("deployed-set-1", wide(Operation::Set, 1), contenders),
        steady("deployed-set-16", wide(Operation::Set, 16), contenders),
        steady("deployed-count-16", wide(Operation::Count, 16), contenders),
        steady("lock-16", wide(Operation::Lock, 16), &[Direct, Predixy, Respguard]),
        crowd(40),
        crowd(150),
    ]
}

fn by_depth() -> Vec<Scenario> {
    let get = |depth| steady(&format!("get-{depth}"), Traffic { depth, ..GET }, ALL);
    let set = |depth| steady(&format!("set-{depth}"), Traffic { depth, ..SET }, ALL);
    DEPTHS.map(get).into_iter().chain(DEPTHS.map(set)).collect()
}

fn patterns() -> Vec<Scenario> {
    let lone = Traffic { clients: 1, ..GET };
    let (fleet, rate) = (Traffic { clients: 5_000, ..Traffic::of(Operation::Mix) }, 4);
    let subscribers = 50;
    vec![
        steady("lone-client", lone, ALL),
        steady("mix", Traffic::of(Operation::Mix), ALL),
        steady("mix-16", Traffic { depth: 16, ..Traffic::of(Operation::Mix) }, ALL),
        steady("set-ex-16", Traffic { depth: 16, ..Traffic::of(Operation::SetExpiring) }, ALL),
        steady("many-get", Traffic { clients: 2_000, ..GET }, ALL),
        steady("many-set", Traffic { clients: 2_000, ..SET }, ALL),
        scenario(
            "fleet",
            format!("{fleet}; each sends {rate} commands a second"),
            Work::Paced(fleet, rate),
            ALL,
        ),
        steady("unshared", SET, &[Haproxy, ShareOff]),
        steady("resp3", Traffic { resp3: true, ..GET }, &[Direct, Haproxy, Respguard]),
        scenario(
            "reconnect",
            format!("{lone}; a new connection for each request"),
            Work::Reconnect(lone),
            ALL,
        ),
        scenario(
            "reconnect-login",
            format!("{lone}; a new connection, AUTH and SELECT for each request"),
            Work::Reconnect(Traffic { logs_in: true, ..lone }),
            STATEFUL,
        ),
        steady("transaction", Traffic::of(Operation::Transaction), STATEFUL),
        steady("script", Traffic { depth: 16, ..Traffic::of(Operation::Script) }, ALL),
        scenario(
            "pubsub",
            format!("PUBLISH of 64 bytes, timed until {subscribers} subscribers have it"),
            Work::FanOut { subscribers },
            STATEFUL,
        ),
    ]
}

fn sizes() -> Vec<Scenario> {
    let large = |traffic| Traffic { value_bytes: 16 << 10, keys: 500, ..traffic };
    let huge = |traffic| Traffic { value_bytes: 1 << 20, keys: 16, clients: 4, ..traffic };
    let list = Traffic::of(Operation::Range { elements: 1_000_000 });
    vec![
        steady("large-get", large(GET), ALL),
        steady("large-set", large(SET), ALL),
        steady("100k-get", Traffic { value_bytes: 100 << 10, keys: 100, ..GET }, ALL),
        steady("huge-get", huge(GET), ALL),
        steady("huge-set", huge(SET), ALL),
        steady("million-elements", Traffic { clients: 1, keys: 1, ..list }, ALL),
    ]
}

fn guardrails() -> Vec<Scenario> {
    let hset = Traffic::of(Operation::Hset);
    let (count, mix) = (Traffic::of(Operation::Count), Traffic::of(Operation::Mix));
    let keys = 1_000_000;
    vec![
        steady("ttl-get", Traffic { depth: 16, ..GET }, &[OnePolicy, ThousandPolicies]),
        steady("ttl-set", Traffic { depth: 16, ..SET }, &[OnePolicy, ThousandPolicies]),
        steady("ttl-hset-1", hset, &[OtherPolicy, OnePolicy]),
        steady("ttl-hset-16", Traffic { depth: 16, ..hset }, &[OtherPolicy, OnePolicy]),
        steady("ttl-count-1", count, &[OtherPolicy, OnePolicy]),
        steady("ttl-count-16", Traffic { depth: 16, ..count }, &[OtherPolicy, OnePolicy]),
        steady("rules", Traffic { depth: 16, ..GET }, &[OneRule, ThousandRules]),
        steady("audit", Traffic { depth: 16, ..mix }, &[Direct, Monitor, Respguard, Audit]),
        scenario(
            "keys",
            format!("`KEYS *` over {keys} keys"),
            Work::ListKeys { keys },
            &[Direct, Respguard],
        ),
    ]
}

fn footprint() -> Vec<Scenario> {
    let idle = |name, traffic: Traffic, contenders| {
        let about = format!("{traffic}; each sends one batch and falls silent");
        scenario(name, about, Work::Idle(traffic), contenders)
    };
    let crowd = Traffic { clients: 5_000, ..GET };
    let burst = Traffic { operation: Operation::Mix, depth: 16, value_bytes: 4 << 10, ..crowd };
    vec![
        idle("idle", crowd, &[Twemproxy, Predixy, Haproxy, Respguard]),
        idle("idle-after-burst", Traffic { keys: 160, ..burst }, &[Haproxy, Respguard]),
    ]
}

fn steady(name: &str, traffic: Traffic, contenders: &[Contender]) -> Scenario {
    scenario(name, traffic.to_string(), Work::Steady(traffic), contenders)
}

fn scenario(name: &str, about: String, work: Work, contenders: &[Contender]) -> Scenario {
    Scenario { name: name.to_owned(), about, work, contenders: contenders.to_vec() }
}
