//! Clients hold the same conversations with a scripted server twice: directly, and through sessions
//! and lanes on a schedule of the fuzzer's. Apart from the refusals, nobody can tell the difference.

#![no_main]

mod network;
mod script;
mod server;

use std::{sync::LazyLock, time::Instant};

use arbitrary::{Arbitrary, Unstructured};
use libfuzzer_sys::fuzz_target;
use respguard::{
    config::Source,
    guard::Policy,
    session::{AuditLevel, Context, Limits, Shared, WorkerState},
};

use self::{
    network::{Auditor, Network, Step},
    script::{Line, Spelling},
    server::{Peer, REFUSED, Store},
};

const CLIENTS: usize = 2;
const INFO: &[u8] = b"run_id:1\r\n";

static POLICIES: LazyLock<[[Policy; 2]; 2]> = LazyLock::new(|| {
    ["", "[[ttl]]\nprefix = 'cache:'\nttl = '5m'"].map(|ttl| {
        let parse = |share| Source::default().parse(&format!("share = '{share}'\n{ttl}"));
        ["reads", "all"].map(|share| parse(share).unwrap().policy)
    })
});

#[derive(Debug, Arbitrary)]
struct Scenario {
    attaches_ttls: bool,
    shares_writes: bool,
    /// Each belongs to the first client or to the second.
    #[arbitrary(with = until_exhausted)]
    events: Vec<(bool, Event)>,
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
}

fuzz_target!(|scenario: Scenario| {
    let mut direct_store = Store::default();
    let direct: [_; CLIENTS] =
        std::array::from_fn(|client| converse(&scenario, client, &mut direct_store));

    let (mut network, mut auditor) = (Network::default(), Auditor::default());
    let cx = &mut Context {
        now: Instant::now(),
        policy: &POLICIES[usize::from(scenario.attaches_ttls)][usize::from(scenario.shares_writes)],
        shared: &Shared::new(Limits::default(), AuditLevel::All),
        worker: &mut WorkerState::default(),
        observer: &mut auditor,
        audit_failed: false,
    };
    direct.iter().for_each(|direct| network.connect(direct.requests.clone(), cx.now));
    for (client, event) in &scenario.events {
        if let Event::Move(step) = event {
            network.step(usize::from(*client), *step, cx);
        }
    }
    network.settle(cx);

    for (client, (link, direct)) in network.links.iter_mut().zip(&direct).enumerate() {
        let (got, expected) = (lines(&link.received), lines(&direct.peer.output));
        let (ran, asked) = (writes(&network.store, client), writes(&direct_store, client));
        let Some(session) = &mut link.session else {
            assert!(expected.starts_with(&got), "{got:?} is not the start of {expected:?}");
            assert!(asked.starts_with(&ran), "{ran:?} is not the start of {asked:?}");
            continue;
        };
        assert_eq!(got, expected);
        assert_eq!(link.received.last(), direct.peer.output.last());
        assert_eq!(ran, asked);
        assert!(link.unsent.is_empty() && session.is_idle() && session.ending().is_none());
        let owes_nothing = !(direct.peer.is_uncounted || direct.peer.was_silent);
        if owes_nothing && !session.client().in_transaction {
            assert_eq!(session.buffered(), 0);
        }
        if owes_nothing && scenario.attaches_ttls {
            for ((_, key), entry) in &network.store.keys {
                assert!(entry.expires || !(key.starts_with("cache:") && owner(key) == client));
            }
        }
        session.handle_close(cx);
    }
    for ((link, direct), audited) in network.links.iter().zip(&direct).zip(auditor.0) {
        assert!(
            audited == direct.commands || (link.session.is_none() && audited < direct.commands)
        );
    }
});

/// A plain `Vec` stops after each element with even odds, which makes for short conversations.
fn until_exhausted(input: &mut Unstructured) -> arbitrary::Result<Vec<(bool, Event)>> {
    std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary())).collect()
}

fn converse(scenario: &Scenario, client: usize, store: &mut Store) -> Direct {
    let mut direct = Direct::default();
    for (serial, (speaker, event)) in scenario.events.iter().enumerate() {
        let Event::Say(line, spelling) = event else { continue };
        let refuses_keys = direct.peer.is_uncounted || direct.peer.is_silent();
        if usize::from(*speaker) == client && !(refuses_keys && matches!(line, Line::Keys)) {
            let words = line.words(client, serial);
            direct.commands += usize::from(!words.is_empty());
            direct.requests.extend(spelling.write(words.clone()));
            direct.peer.take(words, store);
        }
    }
    direct
}

/// The complete lines, with every refusal in the same words.
fn lines(replies: &[u8]) -> Vec<String> {
    let is_refusal = |line: &[u8]| {
        line.starts_with(b"-NOPERM respguard[")
            || line.starts_with(b"-ERR unknown command, with a NUL")
    };
    let complete =
        replies.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let show = |line: &[u8]| match is_refusal(line) {
        true => format!("{REFUSED}\\r\\n"),
        false => line.escape_ascii().to_string(),
    };
    complete.map(show).collect()
}

fn writes(store: &Store, client: usize) -> Vec<&(u8, String, String)> {
    store.writes.iter().filter(|(_, key, _)| owner(key) == client).collect()
}

fn owner(key: &str) -> usize {
    key.rsplit(':').next().unwrap().parse().unwrap()
}
