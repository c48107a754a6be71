//! Sessions and lanes joined to the scripted server in memory. The fuzzer chooses what moves next.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arbitrary::Arbitrary;
use redis_protocol::resp2::types::OwnedFrame;
use respguard::{
    command::Spec,
    guard::{Client, DeferredCheck, FindingSink, Occurrence, Script, ScriptSource, Scripts},
    session::{
        Addresses, Context, Exchange, Lane, LaneKey, Observer, Question, Response, ServerId,
        Session,
    },
};

use crate::server::{Peer, Store};

/// A number is the most bytes that move.
#[derive(Debug, Arbitrary, Clone, Copy)]
pub enum Step {
    ClientWrites(u8),
    ProxyWrites(u8),
    ProxyReads(u8),
    ClientReads(u8),
    LanesWrite(u8),
    LanesRead(u8),
    /// Each of the above in turn.
    Round(u8),
    AnswerQuestion,
    Tick {
        micros: u8,
    },
    HalfClose,
    /// Happens only with a small number, or few conversations would be finished.
    Vanish(u8),
}

#[derive(Default)]
pub struct Network {
    pub store: Store,
    pub links: Vec<Link>,
    lanes: Vec<SharedLink>,
}

/// A client, its session, and the server's end of its own connection.
pub struct Link {
    pub unsent: Vec<u8>,
    pub received: Vec<u8>,
    pub session: Option<Session>,
    peer: Peer,
}

/// A lane and the server's end of it.
struct SharedLink {
    key: LaneKey,
    lane: Lane<usize>,
    peer: Peer,
}

impl Network {
    pub fn connect(&mut self, unsent: Vec<u8>, now: Instant) {
        let client = Client::new(self.links.len() as u64, None);
        let session = Some(Session::new(client, Arc::new(Standalone), false, now));
        self.links.push(Link { unsent, received: vec![], session, peer: Peer::default() });
    }

    /// Moves everything until nothing is left to move.
    pub fn settle(&mut self, cx: &mut Context) {
        for _ in 0..10_000 {
            let round = |client| self.step(client, Step::Round(u8::MAX), cx);
            if (0..crate::CLIENTS).map(round).sum::<usize>() == 0 {
                return;
            }
        }
        panic!("the conversation never ends");
    }

    /// Returns how much moved.
    pub fn step(&mut self, client: usize, step: Step, cx: &mut Context) -> usize {
        match step {
            Step::Round(most) => {
                use Step::*;
                let moves =
                    [ClientWrites, ProxyWrites, LanesWrite, LanesRead, ProxyReads, ClientReads];
                let steps = moves.map(|step| step(most)).into_iter().chain([AnswerQuestion]);
                steps.map(|step| self.step(client, step, cx)).sum()
            }
            Step::LanesWrite(most) => self.write_lanes(most),
            Step::LanesRead(most) => self.read_lanes(most, cx),
            _ => self.step_session(client, step, cx),
        }
    }

    fn step_session(&mut self, client: usize, step: Step, cx: &mut Context) -> usize {
        let Link { unsent, received, session: slot, peer } = &mut self.links[client];
        let Some(session) = slot else { return 0 };
        let mut moved = 0;
        match step {
            Step::ClientWrites(most) if session.wants_requests() && !unsent.is_empty() => {
                moved = start(unsent, most).len();
                session.handle_requests(unsent.drain(..moved).as_slice(), cx);
            }
            Step::ProxyWrites(most) if !session.upstream().is_empty() => {
                let has_boarded = session.wants_lane(cx)
                    && lane_for(session, &mut self.lanes).board(client, session, cx);
                if !has_boarded {
                    let bytes = start(session.upstream(), most);
                    peer.receive(bytes, &mut self.store);
                    session.advance_upstream(bytes.len(), cx.now);
                }
                moved = 1;
            }
            Step::ProxyReads(most) if session.wants_replies() && !peer.output.is_empty() => {
                moved = start(&peer.output, most).len();
                session.handle_replies(peer.output.drain(..moved).as_slice(), cx);
            }
            Step::ClientReads(most) => {
                moved = start(session.output(), most).len();
                received.extend_from_slice(&session.output()[..moved]);
                session.advance_output(moved);
            }
            Step::AnswerQuestion if let Some(question) = session.poll_question() => {
                session.handle_response(respond(question), cx);
                moved = 1;
            }
            Step::Tick { micros } => {
                // Slow enough that no KEYS walk runs out of time.
                cx.now += Duration::from_micros(micros.into());
                session.handle_tick(cx);
                session.trim();
            }
            Step::HalfClose if unsent.is_empty() => session.handle_client_eof(cx),
            Step::Vanish(..32) => {
                session.handle_close(cx);
                *slot = None;
                return 0;
            }
            _ => {}
        }
        moved + usize::from(session.resume(cx))
    }

    fn write_lanes(&mut self, most: u8) -> usize {
        let write = |SharedLink { lane, peer, .. }: &mut SharedLink| {
            let length = start(lane.unsent(), most).len();
            peer.receive(&lane.unsent()[..length], &mut self.store);
            lane.advance(length);
            length
        };
        self.lanes.iter_mut().map(write).sum()
    }

    fn read_lanes(&mut self, most: u8, cx: &mut Context) -> usize {
        let read = |SharedLink { lane, peer, .. }: &mut SharedLink| {
            let mut bytes = start(&peer.output, most);
            let length = bytes.len();
            while !bytes.is_empty() {
                let rider = *lane.next_rider().expect("somebody waits for each reply");
                bytes = lane.deliver(bytes, self.links[rider].session.as_mut(), cx).unwrap();
            }
            peer.output.drain(..length);
            length
        };
        self.lanes.iter_mut().map(read).sum()
    }
}

fn start(bytes: &[u8], most: u8) -> &[u8] {
    &bytes[..bytes.len().min(usize::from(most) + 1)]
}

fn lane_for<'a>(session: &Session, lanes: &'a mut Vec<SharedLink>) -> &'a mut Lane<usize> {
    let index =
        lanes.iter().position(|link| session.has_lane_key(&link.key)).unwrap_or_else(|| {
            let (key, mut peer) = (session.lane_key(), Peer::default());
            (peer.db, peer.resp3) = (session.client().db.unwrap() as u8, key.resp3);
            let lane = Lane::new(ServerId::from_info(crate::INFO).unwrap());
            lanes.push(SharedLink { key, lane, peer });
            lanes.len() - 1
        });
    &mut lanes[index].lane
}

fn respond(question: Question) -> Response {
    match question {
        Question::Analyse(text) => {
            Response::Script(Scripts::default().resolve(&ScriptSource::Text(&text), Instant::now))
        }
        Question::ReadBack(name) => Response::Script(Script::unseen(&name).into()),
        Question::MayRunKeys => Response::Frame(None),
        Question::Ask(_) => Response::Frame(Some(OwnedFrame::Integer(0))),
    }
}

#[derive(Debug)]
struct Standalone;

impl Addresses for Standalone {
    fn translate(&self, _: Option<&Spec>, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

/// Counts the commands that the audit log would hear of, by client.
#[derive(Default)]
pub struct Auditor(pub [usize; crate::CLIENTS]);

impl Observer for Auditor {
    fn command(&mut self, exchange: &Exchange) {
        self.0[exchange.client.id as usize] += 1;
    }

    fn waiting(&mut self, _: &Exchange) {}
    fn sample(&mut self, _: &Exchange, _: u32) {}
    fn login(&mut self, _: &Client, _: &[u8], _: bool) {}
}

impl FindingSink for Auditor {
    fn occurrence(&mut self, _: &Occurrence) {}
    fn defer(&mut self, _: DeferredCheck) {}
}
