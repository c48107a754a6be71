//! Finds collections that keep growing while nothing removes from them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis_protocol::resp2::types::OwnedFrame;

use crate::guard::{RecentMap, RuleContext, fingerprint_of};

/// Lets a burst end, and the removal that follows it arrive.
pub const DELAY: Duration = Duration::from_secs(2);

/// Reads a collection's length each time that a tenth of `max_length` has been added to it.
pub struct Growth {
    max_length: u64,
    states: Arc<RecentMap<State>>,
}

/// A key, or a part of one such as a consumer group.
#[derive(Clone, Copy)]
pub struct Collection<'a> {
    pub key: &'a [u8],
    pub part: Option<&'a [u8]>,
}

/// How to measure one type of collection.
pub struct Measure {
    /// It takes the key and the part. Its reply is the length, or an array that starts with that.
    pub command: &'static str,
    /// Whether a key with an expiry counts as bounded.
    pub expiry_is_a_bound: bool,
    /// The finding's detail for a length.
    pub detail: fn(u64) -> String,
}

#[derive(Default)]
struct State {
    added: u64,
    /// Until then the collection counts as trimmed.
    trimmed_until: Option<Instant>,
    /// What `added` was at the latest check, and when that was due.
    checked: Option<(u64, Instant)>,
    length: Option<u64>,
    expires: bool,
}

impl Growth {
    pub fn new(max_length: u64) -> Self {
        Self { max_length, states: Arc::new(RecentMap::new(16_384, Duration::from_hours(24))) }
    }

    /// Notes a removal, which keeps the collection from being reported for `time`.
    pub fn removed(&self, cx: &RuleContext, collection: Collection, time: Duration) {
        self.states.modify(collection.id(cx), cx.now, |state| {
            state.trimmed_until = Some(cx.now + time);
        });
    }

    pub fn added(
        &self,
        cx: &mut RuleContext,
        collection: Collection,
        count: u64,
        measure: &Measure,
    ) {
        let (id, due, max_length) = (collection.id(cx), cx.now + DELAY, self.max_length);
        if !self.states.upsert(id, cx.now, |state| state.add(count, max_length / 10, cx.now)) {
            return;
        }
        let Collection { key, part } = collection;
        if measure.expiry_is_a_bound {
            let states = self.states.clone();
            cx.confirm_later(Some(key), DELAY / 2, &[b"PTTL", key], move |ttl, _| {
                let expires = matches!(ttl, Some(OwnedFrame::Integer(0..)));
                states.modify(id, due, |state| state.expires = expires);
                None
            });
        }
        let (states, detail) = (self.states.clone(), measure.detail);
        let command: Vec<_> = [measure.command.as_bytes(), key].into_iter().chain(part).collect();
        cx.confirm_later(Some(key), DELAY, &command, move |reply, _| {
            let length = length(reply?)?;
            let grew = states.upsert(id, due, |state| state.has_grown_to(length, due));
            (grew && length > max_length).then(|| detail(length))
        });
    }
}

impl<'a> Collection<'a> {
    pub fn whole(key: &'a [u8]) -> Self {
        Self { key, part: None }
    }

    fn id(&self, cx: &RuleContext) -> u64 {
        fingerprint_of((cx.client.db, self.key, self.part))
    }
}

impl State {
    /// Returns whether it is time for a check.
    fn add(&mut self, count: u64, step: u64, now: Instant) -> bool {
        self.added += count;
        let (added_then, due) = self.checked.unwrap_or((0, now));
        let is_time = !self.is_trimmed(now) && self.added - added_then >= step && now >= due;
        if is_time {
            self.checked = Some((self.added, now + DELAY));
        }
        is_time
    }

    /// A collection that a script or another proxy's client trims may be long, but does not grow.
    fn has_grown_to(&mut self, length: u64, now: Instant) -> bool {
        let grew = match self.length.replace(length) {
            Some(before) => length > before + before / 100,
            None => self.added >= length / 2,
        };
        grew && !self.expires && !self.is_trimmed(now)
    }

    fn is_trimmed(&self, now: Instant) -> bool {
        self.trimmed_until.is_some_and(|until| now < until)
    }
}

fn length(reply: &OwnedFrame) -> Option<u64> {
    let first = if let OwnedFrame::Array(elements) = reply { elements.first()? } else { reply };
    let &OwnedFrame::Integer(length) = first else { return None };
    length.try_into().ok()
}
