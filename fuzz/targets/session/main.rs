//! Clients hold the same conversations with a scripted server twice: directly, and through a router
//! on a schedule of the fuzzer's. Apart from the refusals, nobody can tell the difference.

#![no_main]

mod network;
mod script;
mod server;

use std::{sync::LazyLock, time::Instant};

use arbitrary::{Arbitrary, Unstructured};
use libfuzzer_sys::fuzz_target;
use respguard::{
    config::Source,
    guard::{Client, DeferredCheck, FindingSink, Occurrence, Policy},
    session::{AuditLevel, Context, Exchange, Limits, Observer, Shared, WorkerState},
};

use self::{
    network::{Network, Step},
    script::{Line, Spelling},
    server::{DURABLE, NOT_DURABLE, Peer, REFUSED, Store},
};

const CLIENTS: usize = 3;

static POLICIES: LazyLock<[[Policy; 2]; 2]> = LazyLock::new(|| {
    ["", "[[ttl]]\nprefix = 'cache:'\nttl = '5m'"].map(|ttl| {
        let parse = |share| {
            let text = format!("share = '{share}'\n[rules.keys]\ntimeout = '1h'\n{ttl}");
            Source::default().parse(&text).unwrap().policy
        };
        ["all", "reads"].map(parse)
    })
});

#[derive(Debug, Arbitrary)]
struct Scenario {
    attaches_ttls: bool,
    shares_only_reads: bool,
    /// An audit log of everything keeps commands off the fast path.
    audits: bool,
    /// Replies take the fast path only once there have been too many to sample each.
    is_busy: bool,
    /// Transactions and mixed pipelines take a lane only once such batches have had small replies.
    proves_small: bool,
    /// With few connections, clients lose theirs to one another.
    connections: Option<u8>,
    /// Each with a number that selects the client or the connection.
    #[arbitrary(with = until_exhausted)]
    events: Vec<(u8, Event)>,
}

#[derive(Debug, Arbitrary)]
enum Event {
    Say(Line, Spelling),
    Move(Step),
}

/// One client's conversation without a proxy.
#[derive(Default)]
struct Direct {
    peer: Peer,
    requests: Vec<u8>,
    commands: usize,
    has_queued_keys: bool,
}

fuzz_target!(|scenario: Scenario| {
    let mut direct_store = Store::default();
    let direct: [_; CLIENTS] =
        std::array::from_fn(|client| converse(&scenario, client, &mut direct_store));

    let mut auditor = Auditor::default();
    let audit = if scenario.audits { AuditLevel::All } else { AuditLevel::Off };
    let policies = &POLICIES[usize::from(scenario.attaches_ttls)];
    let cx = &mut Context {
        now: Instant::now(),
        policy: &policies[usize::from(scenario.shares_only_reads)],
        shared: &Shared::new(Limits::default(), audit, None),
        worker: &mut WorkerState::default(),
        observer: &mut auditor,
        audit_failed: false,
    };
    let connections = scenario.connections.map(|number| usize::from(number % 5) + 1);
    let depth = if scenario.is_busy { 7 } else { 1 };
    let mut network = Network::with_lanes(connections, depth, scenario.proves_small, cx);
    for (link, direct) in network.links.iter_mut().zip(&direct) {
        link.unsent.clone_from(&direct.requests);
    }
    for (number, event) in &scenario.events {
        if let Event::Move(step) = event {
            network.step(usize::from(*number), *step, cx);
        }
    }
    // As in Redis, a client that hangs up while it is blocked loses the rest of its pipeline.
    for (link, direct) in network.links.iter_mut().zip(&direct) {
        link.has_vanished |= link.has_sent_eof && !direct.peer.waits.is_empty();
    }
    network.finish(cx);

    for (client, (link, direct)) in network.links.iter().zip(&direct).enumerate() {
        let (got, expected) = (lines(&link.received), lines(&direct.peer.output));
        let store = &network.store;
        let (ran, asked) = (writes(&store.writes, client), writes(&direct_store.writes, client));
        let durable = writes(&store.writes[..store.replicated], client).len();
        for (answer, offset) in waits(&link.received).zip(&direct.peer.waits) {
            let needed = writes(&direct_store.writes[..*offset], client).len();
            assert!(!answer.starts_with(DURABLE.as_bytes()) || durable >= needed, "WAIT lied");
        }
        let audited = auditor.0[client].saturating_sub(link.earlier_commands);
        assert!(audited <= direct.commands);
        // KEYS in a transaction is refused if the connection that asks for DBSIZE breaks.
        let first_difference = got.iter().zip(&expected).find(|(got, expected)| got != expected);
        if network.has_broken
            && direct.has_queued_keys
            && first_difference.is_some_and(|(got, expected)| {
                got.starts_with(REFUSED) && expected.starts_with("+QUEUED")
            })
        {
            continue;
        }
        if link.has_vanished || network.has_broken {
            assert!(expected.starts_with(&got), "{got:?} is not the start of {expected:?}");
            assert!(asked.starts_with(&ran), "{ran:?} is not the start of {asked:?}");
            continue;
        }
        // A walk ends a second after its client has half-closed, and a wait for a connection counts.
        let gave_up = got.iter().position(|line| line.contains("the client closed its side"));
        if let Some(at) = gave_up.filter(|_| link.has_sent_eof && connections.is_some()) {
            assert_eq!((&got[..at], ran), (&expected[..at], asked));
            continue;
        }
        assert_eq!(got, expected);
        assert_eq!(link.received.last(), direct.peer.output.last());
        assert_eq!(ran, asked);
        assert!(audited == direct.commands || !scenario.audits);
        if scenario.attaches_ttls && !direct.peer.is_uncounted {
            for ((_, key), entry) in &store.keys {
                let is_covered = key.starts_with("cache:") && owner(key) == client;
                assert!(entry.expires || !is_covered, "{key} has no TTL");
            }
        }
    }
});

/// A plain `Vec` stops after each element with even odds, which makes for short conversations.
fn until_exhausted(input: &mut Unstructured) -> arbitrary::Result<Vec<(u8, Event)>> {
    std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary())).collect()
}

fn converse(scenario: &Scenario, client: usize, store: &mut Store) -> Direct {
    let mut direct = Direct::default();
    for (serial, (speaker, event)) in scenario.events.iter().enumerate() {
        let Event::Say(line, spelling) = event else { continue };
        let is_refused = match line {
            // Inside a transaction, the size of the database may need a second connection.
            Line::Keys if scenario.connections.is_some() && !direct.peer.is_plain() => true,
            Line::Keys if direct.peer.has_queued_a_missing_db() => true,
            Line::Keys => direct.peer.is_uncounted || direct.peer.is_silent(),
            // Its error for an unknown outcome would abort a transaction.
            Line::Wait => direct.peer.is_uncounted || !direct.peer.is_plain(),
            _ => false,
        };
        if usize::from(*speaker) % CLIENTS == client && !is_refused {
            let words = line.words(client, serial);
            direct.has_queued_keys |= matches!(line, Line::Keys) && !direct.peer.is_plain();
            direct.commands += usize::from(!words.is_empty());
            direct.requests.extend(spelling.write(words.clone()));
            direct.peer.take(words, store);
        }
    }
    direct
}

/// The complete lines, with every refusal in the same words, and every answer to WAIT too.
fn lines(replies: &[u8]) -> Vec<String> {
    let is_refusal = |line: &[u8]| {
        line.starts_with(b"-NOPERM respguard[")
            || line.starts_with(b"-ERR unknown command, with a NUL")
    };
    let show = |line: &[u8]| match line {
        _ if is_refusal(line) => format!("{REFUSED}\\r\\n"),
        _ if answers_wait(line) => NOT_DURABLE.into(),
        _ => line.escape_ascii().to_string(),
    };
    complete_lines(replies).map(show).collect()
}

fn complete_lines(replies: &[u8]) -> impl Iterator<Item = &[u8]> {
    replies.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"))
}

fn waits(replies: &[u8]) -> impl Iterator<Item = &[u8]> {
    complete_lines(replies).filter(|line| answers_wait(line))
}

fn answers_wait(line: &[u8]) -> bool {
    line.starts_with(b"-ERR respguard[wait]")
        || [DURABLE, NOT_DURABLE].iter().any(|answer| line.trim_ascii_end() == answer.as_bytes())
}

fn writes(all: &[server::Write], client: usize) -> Vec<&server::Write> {
    all.iter().filter(|(_, key, _)| owner(key) == client).collect()
}

fn owner(key: &str) -> usize {
    key.rsplit(':').next().unwrap().parse().unwrap()
}

/// Counts the commands that the audit log would hear of, by client.
#[derive(Default)]
struct Auditor([usize; CLIENTS]);

impl Observer for Auditor {
    fn command(&mut self, exchange: &Exchange) {
        self.0[exchange.client.id as usize] += 1;
    }

    fn waiting(&mut self, _: &Exchange) {}
    fn sample(&mut self, _: &Exchange, _: u32) {}
    fn login(&mut self, _: &Client, _: &[u8], _: bool) {}
    fn copy_failed(&mut self, _: &Client, _: &str) {}
}

impl FindingSink for Auditor {
    fn occurrence(&mut self, _: &Occurrence) {}
    fn defer(&mut self, _: DeferredCheck) {}
}
