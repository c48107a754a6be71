//! Which faults there have been, and when. They decide what a client may be told.

use std::time::Duration;

use crate::{client::Client, model::User, network::ProxyConfig};

pub struct Conditions {
    pub busy: Spell,
    pub disk_full: Spell,
    pub paused: Spell,
    /// The server refuses new connections.
    pub unreachable: Spell,
    /// Under a cap, clients with state hold so many connections that another may get none.
    pub crowded: Spell,
    /// The same, and one of them may keep its connection while it waits for leave to do so.
    pub overcrowded: Spell,
    /// Each with when it was set.
    pub app_passwords: Vec<(Duration, String)>,
    pub has_gained_password: bool,
    /// A connection has been silent for a while, by a pause or a stall.
    pub has_stalled: bool,
    pub is_capped: bool,
    pub has_undo: bool,
    /// The server has closed a connection without being asked to.
    pub has_lost_connection: bool,
}

/// When a condition last held.
#[derive(Debug, Default, Clone, Copy)]
pub struct Spell(Option<Duration>);

impl Conditions {
    pub fn new(proxy: &ProxyConfig) -> Self {
        let (busy, disk_full, paused, unreachable, crowded, overcrowded) = Default::default();
        let app_passwords = vec![(Duration::ZERO, User::App.first_password().into())];
        let (has_gained_password, has_stalled, has_lost_connection) = Default::default();
        Self {
            busy,
            disk_full,
            paused,
            unreachable,
            crowded,
            overcrowded,
            app_passwords,
            has_gained_password,
            has_stalled,
            is_capped: proxy.cap.is_some(),
            has_undo: proxy.has_undo,
            has_lost_connection,
        }
    }

    /// Whether the proxy may have failed to get a connection other than a client's own.
    pub fn may_lack_connection(&self) -> bool {
        self.is_capped
            || self.has_lost_connection
            || self.has_gained_password
            || self.has_changed_password()
            || [self.unreachable, self.busy, self.paused]
                .iter()
                .any(|it| it.reaches(Duration::ZERO))
    }

    /// Whether a client that has waited since then may get no connection for other clients' sake.
    pub fn is_crowded_for(&self, client: &Client, since: Duration) -> bool {
        self.overcrowded.reaches(since)
            || (self.crowded.reaches(since) && client.may_keep_connection())
    }

    pub fn has_changed_password(&self) -> bool {
        self.app_passwords.len() > 1
    }
}

impl Spell {
    pub fn hold_until(&mut self, end: Duration) {
        self.0 = Some(end);
    }

    /// Whether it has held at this time or later.
    pub fn reaches(self, time: Duration) -> bool {
        self.0.is_some_and(|end| end >= time)
    }
}
