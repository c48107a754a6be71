//! Conversations in memory, for what is hard to see or to time from outside.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, BytesMut};
use redis_protocol::resp2::types::OwnedFrame;

use super::*;
use crate::{
    command::Spec,
    guard::{
        ActiveRule, DeferredCheck, FindingSink, Mode, Occurrence, Policy, Share, TtlPolicies,
        TtlPolicy, testing::start_of_time,
    },
    resp::{Read, RequestLimits},
};

/// A session, with the test playing both client and server. `¶` is CRLF.
struct Talk {
    session: Session,
    policy: Policy,
    shared: Shared,
    worker: WorkerState,
    audit: Audit,
    lane: Lane<()>,
    now: Instant,
}

#[derive(Debug, Default)]
struct Audit(Vec<String>);

impl Talk {
    fn new() -> Self {
        let (now, ttl) = (start_of_time(), Some(Duration::from_secs(60)));
        let cache = TtlPolicy {
            prefix: b"c:"[..].into(),
            ttl,
            jitter: Duration::ZERO,
            grace: Duration::ZERO,
            db: None,
        };
        Self {
            session: Session::new(Client::new(1, None), Arc::new(Audit::default()), false, now),
            policy: Policy::new(
                Mode::Enforce,
                Share::Reads,
                ActiveRule::defaults(),
                TtlPolicies::new(vec![cache]),
            ),
            shared: Shared::new(Limits::default(), AuditLevel::All),
            worker: WorkerState::default(),
            audit: Audit::default(),
            lane: Lane::new(ServerId::from_info(b"run_id:one\r\n").unwrap()),
            now,
        }
    }

    /// One that meets every condition for a lane.
    fn sharing() -> Self {
        let mut talk = Self::new();
        talk.exchange("GET k", "$-1¶");
        assert!(!talk.boards("GET k"));
        assert_eq!(talk.server_reads(), "GET k; INFO server");
        talk.server_says("$-1¶$12¶run_id:one¶¶");
        assert_eq!(talk.client_reads(), "$-1¶");
        talk
    }

    fn with<R>(&mut self, work: impl FnOnce(&mut Session, &mut Lane<()>, &mut Context) -> R) -> R {
        let Self { session, policy, shared, worker, audit, lane, now } = self;
        work(
            session,
            lane,
            &mut Context {
                now: *now,
                policy,
                shared,
                worker,
                observer: audit,
                audit_failed: false,
            },
        )
    }

    /// `commands` are separated by semicolons.
    fn client_says(&mut self, commands: &str) {
        let inline = commands.replace(';', "\n") + "\n";
        self.with(|session, _, cx| session.handle_requests(inline.as_bytes(), cx));
    }

    fn server_says(&mut self, replies: &str) {
        self.with(|session, _, cx| {
            session.handle_replies(replies.replace('¶', "\r\n").as_bytes(), cx)
        });
    }

    fn lane_says(&mut self, replies: &str) -> Result<usize, LaneBroken> {
        let bytes = replies.replace('¶', "\r\n");
        self.with(|session, lane, cx| {
            lane.deliver(bytes.as_bytes(), Some(session), cx).map(<[u8]>::len)
        })
    }

    fn server_reads(&mut self) -> String {
        let (mut bytes, mut reader, mut commands) =
            (BytesMut::from(self.session.upstream()), RequestReader::default(), Vec::new());
        if !bytes.is_empty() {
            self.session.advance_upstream(bytes.len(), self.now);
        }
        while let Ok(Read::Request(request, length)) = reader.read(&bytes, &RequestLimits::NONE) {
            commands
                .push(String::from_utf8(request.args().collect::<Vec<_>>().join(&b' ')).unwrap());
            bytes.advance(length);
        }
        commands.join("; ")
    }

    fn client_reads(&mut self) -> String {
        let output = String::from_utf8(self.session.output().to_vec()).unwrap();
        self.session.advance_output(output.len());
        output.replace("\r\n", "¶")
    }

    fn exchange(&mut self, commands: &str, replies: &str) {
        self.client_says(commands);
        self.server_reads();
        self.server_says(replies);
        self.client_reads();
    }

    fn boards(&mut self, commands: &str) -> bool {
        self.client_says(commands);
        self.with(|session, lane, cx| session.wants_lane(cx) && lane.board((), session, cx))
    }
}

impl FindingSink for Audit {
    fn occurrence(&mut self, _: &Occurrence) {}
    fn defer(&mut self, _: DeferredCheck) {}
}

impl Observer for Audit {
    fn command(&mut self, Exchange { command, reply, .. }: &Exchange) {
        let outcome = reply.map_or(&b"unknown"[..], |reply| reply.error_code().unwrap_or(b"ok"));
        self.0.push(format!("{} {}", command.name(), outcome.escape_ascii()));
    }

    fn waiting(&mut self, exchange: &Exchange) {
        self.0.push(format!("{} waits", exchange.command.name()));
    }

    fn sample(&mut self, _: &Exchange, _: u32) {}
    fn login(&mut self, _: &Client, _: &[u8], _: bool) {}
}

impl Addresses for Audit {
    fn translate(&self, _: Option<&Spec>, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

#[test]
fn a_login_goes_out_alone() {
    let mut talk = Talk::new();
    talk.client_says("PING; AUTH pw; GET k");
    for (request, reply) in [("PING", "+PONG¶"), ("AUTH pw", "+OK¶"), ("GET k", "$-1¶")] {
        assert_eq!(talk.server_reads(), request);
        talk.server_says(reply);
    }
    assert_eq!(talk.client_reads(), "+PONG¶+OK¶$-1¶");
}

#[test]
fn a_write_is_acknowledged_only_once_its_ttl_is_attached() {
    let mut talk = Talk::new();
    talk.client_says("PING; SET c:s v; INCR c:n; INCR c:n; SADD c:same m; BLPOP q 0");
    assert_eq!(talk.server_reads(), "PING; SET c:s v PX 60000; INCR c:n; INCR c:n; SADD c:same m");
    talk.server_says("+PONG¶+OK¶:1¶:2¶:0¶");
    assert_eq!(
        (&*talk.client_reads(), &*talk.server_reads()),
        ("+PONG¶+OK¶", "PEXPIRE c:n 60000 NX")
    );
    talk.server_says(":1¶");
    assert_eq!((&*talk.client_reads(), &*talk.server_reads()), (":1¶:2¶:0¶", "BLPOP q 0"));
}

#[test]
fn a_modules_command_is_described_once_and_then_covered() {
    let mut talk = Talk::new();
    talk.client_says("JSON.SET c:a $ 1; json.set c:b $ 1 NX");
    assert!(
        matches!(talk.session.poll_question(), Some(Question::Ask(words)) if words[2] == b"JSON.SET")
    );
    let (text, number) = (|text: &str| OwnedFrame::BulkString(text.into()), OwnedFrame::Integer);
    let entry = vec![
        text("json.set"),
        number(-4),
        OwnedFrame::Array(vec![text("write")]),
        number(1),
        number(1),
        number(1),
    ];
    let info = OwnedFrame::Array(vec![OwnedFrame::Array(entry)]);
    talk.with(|session, _, cx| session.handle_response(Response::Frame(Some(info)), cx));
    assert_eq!(talk.server_reads(), "JSON.SET c:a $ 1; json.set c:b $ 1 NX");
    talk.server_says("+OK¶$-1¶");
    assert_eq!(talk.server_reads(), "PEXPIRE c:a 60000 NX");
}

#[test]
fn a_refusal_that_the_server_overrules_is_forgotten() {
    let mut talk = Talk::new();
    talk.exchange("FLUSHALL; FLUSHALL", "-NOAUTH¶-NOAUTH¶");
    assert_eq!(talk.session.buffered(), 0);
}

#[test]
fn a_large_reply_streams() {
    let mut talk = Talk::new();
    talk.client_says("LRANGE l 0 -1");
    talk.server_says("*1000000¶$1¶a¶$1");
    assert_eq!(talk.client_reads(), "*1000000¶$1¶a¶$1");
}

#[test]
fn a_walk_drops_duplicates_and_stops_when_the_client_has_left() {
    let page = |cursor, keys| format!("*2¶$1¶{cursor}¶*2¶{keys}");
    for (has_left, answer) in
        [(false, "*3¶$1¶a¶$2¶ab¶$1¶c¶"), (true, "-ERR respguard[keys]: the walk stopped")]
    {
        let mut talk = Talk::new();
        talk.client_says("KEYS *; SET later v");
        assert_eq!(talk.session.poll_question(), Some(Question::MayRunKeys));
        talk.with(|session, _, cx| session.handle_response(Response::Frame(None), cx));
        assert_eq!(talk.server_reads(), "SCAN 0 MATCH * COUNT 100");
        if has_left {
            talk.with(|session, _, cx| session.handle_client_eof(cx));
        }
        talk.now += Duration::from_secs(2);
        talk.server_says(&page(7, "$1¶a¶$2¶ab¶"));
        if !has_left {
            assert_eq!(talk.server_reads(), "SCAN 7 MATCH * COUNT 125");
            talk.server_says(&page(0, "$1¶a¶$1¶c¶"));
        }
        assert!(talk.client_reads().starts_with(answer));
        assert_eq!(talk.server_reads(), "SET later v");
    }
}

#[test]
fn each_command_is_reported_once_with_its_real_outcome() {
    let mut talk = Talk::new();
    talk.exchange(
        "MULTI; INCR a; INCR b; EXEC",
        "+OK¶+QUEUED¶+QUEUED¶*2¶:1¶>1¶+push¶-WRONGTYPE no¶",
    );
    talk.exchange("MULTI; DEL a; DISCARD; BLPOP q 0; GET k", "+OK¶+QUEUED¶+OK¶");
    talk.now += Duration::from_secs(6);
    talk.with(|session, _, cx| {
        session.handle_tick(cx);
        session.handle_tick(cx);
        session.handle_close(cx);
    });
    let expected = "MULTI ok, INCR ok, INCR WRONGTYPE, EXEC ok, MULTI ok, DEL DISCARDED, DISCARD ok, \
        BLPOP waits, BLPOP unknown, GET unknown";
    assert_eq!(talk.audit.0.join(", "), expected);
}

#[test]
fn what_follows_a_batch_on_a_lane_waits_for_its_replies() {
    let mut talk = Talk::sharing();
    assert!(talk.boards("GET a; EXISTS b"));
    assert!(!talk.boards("GET c") && !talk.boards("SET a 1"));
    assert_eq!(talk.lane_says("$1¶x"), Ok(0));
    assert_eq!(talk.server_reads(), "");
    assert_eq!(talk.lane_says("¶:0¶+another's¶"), Ok(12));
    assert_eq!((&*talk.client_reads(), &*talk.server_reads()), ("$1¶x¶:0¶", "GET c; SET a 1"));
    assert_eq!(talk.lane_says("+stray¶"), Err(LaneBroken));
}

#[test]
fn only_a_small_batch_of_short_reads_takes_a_lane() {
    let (many, long) = (["GET k"; 200].join(";"), format!("GET {}", "k".repeat(20_000)));
    for batch in [
        "GET k; SET k v",
        "HGETALL h",
        "BLPOP q 1",
        "CLIENT GETNAME",
        "MODULE.GET k",
        "GET k; FLUSHALL",
        &many,
        &long,
    ] {
        assert!(!Talk::sharing().boards(batch), "{batch:.20}");
    }
}

#[test]
fn the_policy_says_what_may_share() {
    for (mode, share, batch, boards) in [
        (Mode::Enforce, Share::Off, "GET k", false),
        (Mode::Observe, Share::All, "GET k", false),
        (Mode::Enforce, Share::All, "SET k v; GET k", true),
        (Mode::Enforce, Share::All, "BLPOP q 1", false),
    ] {
        let mut talk = Talk::sharing();
        (talk.policy.mode, talk.policy.share) = (mode, share);
        assert_eq!(talk.boards(batch), boards, "{mode:?} {share:?} {batch}");
    }
}

#[test]
fn state_on_the_own_connection_keeps_a_client_off_the_lanes() {
    let large = format!("$9000¶{}¶", "v".repeat(9000));
    for (commands, replies, boards) in [
        ("PING", "+PONG¶", true),
        ("CLIENT NEWFLAG", "-ERR unknown subcommand¶", true),
        ("WATCH k; UNWATCH; MULTI; EXEC", "+OK¶+OK¶+OK¶*0¶", true),
        ("MULTI", "+OK¶", false),
        ("WATCH k", "+OK¶", false),
        ("SUBSCRIBE c", "*3¶$9¶subscribe¶$1¶c¶:1¶", false),
        ("CLIENT TRACKING ON", "+OK¶", false),
        ("CLIENT NEWFLAG", "+OK¶", false),
        ("HIMPORT PREPARE", "+OK¶", false),
        ("ASKING", "+OK¶", false),
        ("MONITOR", "+OK¶", false),
        ("SET k v", "", false),
        ("PING", "+PONG¶>2¶$10¶inval", false),
        ("GET big", &large, false),
    ] {
        let mut talk = Talk::sharing();
        talk.exchange(commands, replies);
        assert_eq!(talk.boards("GET k"), boards, "after {commands}");
    }
}

#[test]
fn unread_replies_keep_a_client_off_the_lanes() {
    let mut talk = Talk::sharing();
    assert!(talk.boards("GET k"));
    talk.lane_says("$-1¶").unwrap();
    assert!(!talk.boards("GET k"));
}

#[test]
fn after_each_change_of_login_the_server_must_accept_a_read_first() {
    for change in ["AUTH pw", "HELLO 2", "SELECT 1", "RESET"] {
        let mut talk = Talk::sharing();
        talk.exchange(change, "+OK¶");
        for (reply, boards) in [("-NOAUTH¶", false), ("$-1¶", false), ("", true)] {
            assert_eq!(talk.boards("GET k"), boards, "after {change}");
            talk.exchange("", reply);
        }
    }
}

#[test]
fn a_lane_to_another_server_is_not_taken() {
    let mut talk = Talk::sharing();
    talk.lane = Lane::new(ServerId::from_info(b"run_id:two\r\n").unwrap());
    assert!(!talk.boards("GET k"));
}

#[test]
fn the_own_connection_is_used_twice_a_second() {
    let mut talk = Talk::sharing();
    talk.now += Duration::from_millis(501);
    assert!(!talk.boards("GET k"));
    talk.exchange("", "$-1¶");
    assert!(talk.boards("GET k"));
}

/// A full audit log keeps every reply on the general path, which makes that the reference.
#[test]
fn runs_of_routine_replies_end_as_they_would_one_by_one() {
    let large = format!("$2000000¶{}¶", "v".repeat(2_000_000));
    let kinds = [
        ("GET k", "$2¶hi¶"),
        ("GET k", "$-1¶"),
        ("INCR n", ":-7¶"),
        ("INCR n", "-ERR no¶"),
        ("LRANGE l 0 1", "*1¶_¶"),
        ("WATCH k", "+OK¶"),
        ("PING", ">1¶+push¶+PONG¶"),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut script: Vec<_> = (0..4000).map(|_| *rng.choice(&kinds).unwrap()).collect();
    script.push(("GET big", &large));
    let outcomes = [AuditLevel::All, AuditLevel::Findings].map(|level| {
        let (mut talk, mut heard) = (Talk::new(), String::new());
        talk.shared.audit = level;
        for batch in script.chunks(50) {
            let (commands, replies): (Vec<_>, String) = batch.iter().copied().unzip();
            talk.client_says(&commands.join(";"));
            talk.server_reads();
            talk.now += Duration::from_micros(300);
            talk.server_says(&replies);
            heard += &talk.client_reads();
        }
        assert!(talk.session.is_idle() && talk.session.buffered() == 0);
        assert_eq!(talk.audit.0.last().unwrap(), "GET ok", "big-reply has seen the large one");
        (heard, format!("{:?}", talk.worker.counters))
    });
    assert!(outcomes[0] == outcomes[1]);
}
