//! Walks one server's databases in short steps.
//!
//! A step is one pipeline: TYPE, PTTL and MEMORY USAGE for each key of the last page, and SCAN for
//! the next page. None of them counts as a use of the key for eviction. While the server works on
//! a step, the keys of the step before are tallied.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use indicatif::ProgressBar;

use super::TtlPlan;
use crate::{
    admin::connection::{AdminConnection, PipelineReplies, error_text},
    report::scan::{Gap, KeyExpiry, ScannedKey, Tally},
    resp::Reply,
    session::Pace,
};

/// Replaces `PEXPIRE NX`, which Redis 6.2 lacks.
const EXPIRE_SCRIPT: &[u8] =
    b"return redis.call('pttl', KEYS[1]) == -1 and redis.call('pexpire', KEYS[1], ARGV[1]) or 0";

pub struct ScanOptions<'a> {
    /// `None` is every database.
    pub db: Option<u32>,
    pub plan: TtlPlan<'a>,
    pub apply: bool,
    pub pause: Option<Duration>,
}

pub struct ServerScan<'a> {
    connection: AdminConnection,
    options: &'a ScanOptions<'a>,
    pace: Pace,
    sent_at: Instant,
    may_measure: bool,
    has_expire_nx: bool,
}

impl<'a> ServerScan<'a> {
    pub fn new(connection: AdminConnection, options: &'a ScanOptions<'a>) -> Self {
        let (pace, sent_at) = (Pace::default(), Instant::now());
        Self { connection, options, pace, sent_at, may_measure: true, has_expire_nx: true }
    }

    pub async fn run(
        &mut self,
        db: u32,
        tally: &mut Tally,
        progress: &ProgressBar,
    ) -> anyhow::Result<()> {
        if let Err(refusal) = self.connection.select(db).await? {
            tally.add_gap(Gap::Keys, format!("Database {db} was not scanned: {refusal}."));
            return Ok(());
        }
        self.pace = Pace::default();
        let mut page_count = self.pace.count();
        self.push_scan(b"0");
        self.send().await?;
        let mut page = self.receive(page_count).await?;
        let mut is_last = self.send_step(&page).await?;
        loop {
            // The look-ups take most of a step's time, so it is recorded with the COUNT of their
            // page.
            let step_count = std::mem::replace(&mut page_count, self.pace.count());
            let replies = self.receive(step_count).await?;
            let lookups = replies.iter().skip(usize::from(!is_last));
            let mut keys = self.read_keys(read_page(&page)?.1, lookups, tally)?;
            if self.options.apply {
                self.attach_ttls(&mut keys, tally).await?;
            }
            let mut tally_keys = || {
                progress.inc(keys.len() as u64);
                keys.drain(..).for_each(|key| tally.add(&key));
            };
            if is_last {
                tally_keys();
                return Ok(());
            } else if let Some(pause) = self.options.pause {
                // An interruption during the pause must not lose the count of attached TTLs.
                tally_keys();
                tokio::time::sleep(pause).await;
            }
            let next_is_last = self.send_step(&replies).await;
            tally_keys();
            (page, is_last) = (replies, next_is_last?);
        }
    }

    /// Asks for the next page, and about the keys of this one. Returns whether this is the last.
    async fn send_step(&mut self, page: &PipelineReplies) -> anyhow::Result<bool> {
        let (cursor, names) = read_page(page)?;
        if cursor != b"0" {
            self.push_scan(cursor);
        }
        for name in names_in(names) {
            self.connection.push(&[b"TYPE", name]);
            self.connection.push(&[b"PTTL", name]);
            if self.may_measure {
                self.connection.push(&[b"MEMORY", b"USAGE", name]);
            }
        }
        self.send().await?;
        Ok(cursor == b"0")
    }

    async fn send(&mut self) -> io::Result<()> {
        self.sent_at = Instant::now();
        self.connection.send().await
    }

    async fn receive(&mut self, count: u32) -> io::Result<PipelineReplies> {
        let replies = self.connection.receive().await?;
        self.pace.record(count, self.sent_at.elapsed());
        Ok(replies)
    }

    fn push_scan(&mut self, cursor: &[u8]) {
        let count = self.pace.count().to_string();
        self.connection.push(&[b"SCAN", cursor, b"COUNT", count.as_bytes()]);
    }

    /// Pairs the names with the replies to their look-ups, and leaves out keys that have gone.
    fn read_keys<'k>(
        &mut self,
        names: Reply<'k>,
        mut replies: impl Iterator<Item = Reply<'k>>,
        tally: &mut Tally,
    ) -> anyhow::Result<Vec<ScannedKey<'k>>> {
        let (db, was_measured) = (self.connection.db(), self.may_measure);
        let mut next = || replies.next().context("a reply is missing");
        let mut keys = Vec::new();
        for name in names_in(names) {
            let (kind, ttl) = (next()?, next()?);
            let size = if was_measured { Some(next()?) } else { None };
            if let Some(error) = [kind, ttl].into_iter().find(Reply::is_error) {
                tally.add_unexamined(|| error_text(error));
            } else if let Some(error) = size.filter(|size| self.may_measure && is_denial(size)) {
                self.may_measure = false;
                let refusal = error_text(error);
                tally.add_gap(Gap::Sizes, format!("Sizes need MEMORY USAGE: {refusal}."));
            }
            let kind = kind.bytes().strip_prefix(b"+").map(<[u8]>::trim_ascii_end);
            let expiry = match ttl.integer() {
                _ if kind == Some(b"none") => continue,
                Some(-2) => continue,
                Some(-1) => {
                    self.options.plan.covering(db, name).map_or(KeyExpiry::None, KeyExpiry::Due)
                }
                Some(millis) => KeyExpiry::In(millis),
                None => KeyExpiry::Unknown,
            };
            let bytes = size.and_then(|size| size.integer()).map(|bytes| bytes as u64);
            keys.push(ScannedKey { db, name, kind, expiry, bytes });
        }
        Ok(keys)
    }

    /// The server checks again that a key has no expiry, since the app may have set one meanwhile.
    async fn attach_ttls(
        &mut self,
        keys: &mut [ScannedKey<'_>],
        tally: &mut Tally,
    ) -> anyhow::Result<()> {
        let mut replies = self.send_expiries(keys).await?;
        let lacks_nx = replies.first().bytes().starts_with(b"-ERR wrong number of arguments");
        if self.has_expire_nx && lacks_nx {
            self.has_expire_nx = false;
            replies = self.send_expiries(keys).await?;
        }
        let due = keys.iter_mut().filter_map(|key| Some((key.expiry.due_policy()?, key)));
        for ((policy, key), reply) in due.zip(replies.iter()) {
            match reply.integer() {
                Some(1) => key.expiry = KeyExpiry::Attached(policy),
                Some(_) => key.expiry = KeyExpiry::In(0),
                None => tally.add_failed_expiry(|| error_text(reply)),
            }
        }
        Ok(())
    }

    async fn send_expiries(&mut self, keys: &[ScannedKey<'_>]) -> io::Result<PipelineReplies> {
        let mut digits = itoa::Buffer::new();
        for ScannedKey { name, expiry, .. } in keys {
            let Some(policy) = expiry.due_policy() else { continue };
            let millis = digits.format(self.options.plan.random_ttl_millis(policy)).as_bytes();
            match self.has_expire_nx {
                true => self.connection.push(&[b"PEXPIRE", name, millis, b"NX"]),
                false => self.connection.push(&[b"EVAL", EXPIRE_SCRIPT, b"1", name, millis]),
            }
        }
        self.connection.exchange().await
    }
}

/// Splits the first reply, which is to SCAN, into the cursor and the array of names.
fn read_page(replies: &PipelineReplies) -> anyhow::Result<(&[u8], Reply<'_>)> {
    let reply = replies.first();
    ensure!(!reply.is_error(), "{}", error_text(reply));
    let mut parts = reply.elements();
    let cursor = parts.next().and_then(|cursor| cursor.bulk());
    cursor.zip(parts.next()).context("the reply to SCAN cannot be read")
}

fn names_in(array: Reply<'_>) -> impl Iterator<Item = &[u8]> {
    array.elements().filter_map(|name| name.bulk())
}

/// Whether the user may not run the command, or the server has disabled it.
fn is_denial(reply: &Reply) -> bool {
    reply.is_error() && matches!(reply.error_code(), Some(b"NOPERM" | b"ERR"))
}
