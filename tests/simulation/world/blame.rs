//! Which clients a fault has touched. Only they may be closed, and only until they have shown by a
//! later reply that they are unharmed.

use std::time::Duration;

use super::World;
use crate::{
    client::{Client, State},
    model::{Cause, Product, User},
    network::CONNECT_TIMEOUT,
    twin::Sent,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Touch {
    /// The fault may have met the client at this time.
    Maybe(Duration),
    /// The proxy learned at this time that the server had closed the client's own connection.
    Surely(Duration),
    /// Its next replay will fail, whenever that is.
    Lasting,
}

impl World<'_> {
    pub(super) fn blame_loss(&mut self, connection: usize, cause: Cause, is_end: bool) {
        let (now, is_capped) = (self.network.now, self.conditions.is_capped);
        let (worker, is_lane) =
            (self.network.worker_of(connection), self.network.is_lane(connection));
        let is_read_lane =
            self.ledger.connections.get(&connection).is_some_and(|it| it.is_read_lane);
        self.conditions.has_lost_connection = true;
        if is_end {
            self.blame_last_connection(worker);
        }
        for client in self.clients.iter().filter(|client| client.worker == worker) {
            let account = &mut self.ledger.accounts[client.number];
            let is_own = account.own == Some(connection);
            // The server cannot tell whose a connection is until a command names a key.
            let may_be_own = is_own || account.own.is_none() || is_capped;
            let is_touched = match cause {
                Cause::Killed if is_lane => !is_read_lane && client.twin.has_unconfirmed_write(),
                _ if is_lane => false,
                Cause::Timeout => may_be_own && was_idle(client, now),
                _ => may_be_own,
            };
            if is_touched && matches!(account.touch, None | Some(Touch::Maybe(_))) {
                let is_sure = is_own && is_end && !is_capped;
                account.touch = Some(if is_sure { Touch::Surely(now) } else { Touch::Maybe(now) });
            }
        }
    }

    /// A known limit: under a cap, a proxy takes the loss of its last connection for a restart.
    fn blame_last_connection(&mut self, worker: usize) {
        let count = self.scenario.proxy.workers;
        let workers = worker / count * count..(worker / count + 1) * count;
        if self.conditions.is_capped && !workers.clone().any(|it| self.network.has_connections(it))
        {
            for client in self.clients.iter().filter(|client| workers.contains(&client.worker)) {
                self.ledger.accounts[client.number].touch = Some(Touch::Lasting);
            }
        }
    }

    pub(super) fn blame_refusal(&mut self, worker: usize) {
        self.blame_last_connection(worker);
        for client in self.clients.iter().filter(|client| client.worker == worker) {
            let account = &mut self.ledger.accounts[client.number];
            let may_need_one = account.own.is_none() || self.conditions.is_capped;
            if may_need_one && matches!(account.touch, None | Some(Touch::Maybe(_))) {
                account.touch = Some(Touch::Maybe(self.network.now));
            }
        }
    }

    /// Under a cap, touches the clients that have sent such a command.
    pub(super) fn blame_replay(&mut self, fails_after: impl Fn(&str) -> bool) {
        for client in self.clients.iter().filter(|_| self.conditions.is_capped) {
            if client.twin.sent().iter().any(|sent| fails_after(&sent.line)) {
                self.ledger.accounts[client.number].touch = Some(Touch::Lasting);
            }
        }
    }

    /// Under a cap, clients with state may keep half of the connections from the others.
    pub(super) fn note_crowding(&mut self) {
        let Some(cap) = self.scenario.proxy.cap else { return };
        let holders =
            self.clients.iter().filter(|it| it.state != State::Gone && it.may_keep_connection());
        if holders.clone().count() >= cap / 2 {
            let until = self.network.now + super::WATCH_PERIOD;
            self.conditions.crowded.hold_until(until);
            // A known limit: these commands tie a client to its connection without leave.
            let is_tied = |client: &Client| {
                let is_anonymous = client.twin.connection().user.is_none();
                client.twin.sent().iter().map(Sent::name).any(|name| {
                    name == "WAIT"
                        || name.starts_with("MODULE.")
                        || (is_anonymous && name == "EVAL")
                })
            };
            if holders.clone().any(is_tied) {
                self.conditions.overcrowded.hold_until(until);
            }
        }
    }

    /// Call after replies have come.
    pub(super) fn note_progress(&mut self, number: usize) {
        let touch = &mut self.ledger.accounts[number].touch;
        let answered = self.clients[number].twin.confirmed().last().map(|sent| sent.at);
        match *touch {
            Some(Touch::Maybe(at)) if answered > Some(at) => *touch = None,
            Some(Touch::Surely(at)) => {
                assert!(answered <= Some(at), "client {number} lives on after its connection's end")
            }
            _ => {}
        }
    }

    pub(super) fn check_turning_away(&mut self, number: usize) {
        self.note_crowding();
        let (client, conditions) = (&self.clients[number], &self.conditions);
        let since = client.waits_since();
        let has_waited = self.network.now >= since + CONNECT_TIMEOUT;
        let is_starved = conditions.is_capped
            && (conditions.is_crowded_for(client, since)
                || conditions.unreachable.reaches(since)
                || (has_waited && conditions.paused.reaches(since)));
        let account = &mut self.ledger.accounts[number];
        assert!(account.touch.is_some() || is_starved, "client {number} was refused a connection");
        account.is_turned_away = true;
    }

    pub(super) fn check_close(&mut self, number: usize) {
        let (client, since) = (&self.clients[number], self.clients[number].waits_since());
        // It gets no error with replies off, or if it could take that for another command's reply.
        let is_starved = self.network.now >= since + CONNECT_TIMEOUT
            && (self.conditions.is_crowded_for(client, since)
                || (self.conditions.is_capped && self.conditions.paused.reaches(since)));
        // A known limit: a busy server does not queue a transaction again after a look-up.
        let has_lost_transaction = self.conditions.busy.reaches(since)
            && (client.twin.connection().transaction.is_some()
                || client.twin.unconfirmed().iter().any(|sent| sent.name() == "MULTI"))
            && client.twin.unconfirmed().iter().any(Sent::may_need_look_up);
        if is_starved || has_lost_transaction {
            self.ledger.accounts[number].touch = Some(Touch::Lasting);
        }
        let has_all = !(client.twin.expects_more() || client.has_partial_line());
        let has_asked = client.hung_up_at.is_some() || client.twin.connection().closed.is_some();
        let is_fine =
            (has_asked && has_all) || client.has_split_error() || self.may_be_cut_short(number);
        assert!(is_fine, "client {number} was closed, though no fault touched it");
    }

    /// Whether the client's last commands may have been lost.
    pub(super) fn may_be_cut_short(&self, number: usize) -> bool {
        let (client, account) = (&self.clients[number], &self.ledger.accounts[number]);
        // A command that a pause holds, or that waits for a connection, is dropped with its client.
        let since = client.twin.unconfirmed().first().map(|sent| sent.at);
        let may_be_held =
            since.is_some_and(|it| self.conditions.is_capped || self.conditions.paused.reaches(it));
        let has_left =
            client.hung_up_at.is_some() && (may_be_held || client.last_command_has("BLPOP"));
        // A known limit: a database cannot be selected again after a login as a user who may not.
        let state = client.twin.connection();
        // Another: without HELLO, a client that has not logged in may be taken for one that has.
        let is_misjudged =
            state.user.is_none() && self.scenario.setup.product == Product::LacksHello;
        let may_fail_replay = self.conditions.is_capped
            && ((state.user == Some(User::Few) && state.db > 0) || is_misjudged);
        account.touch.is_some()
            || may_fail_replay
            || account.is_turned_away
            || has_left
            || self.network.was_reset(number)
    }
}

/// Whether the server's `timeout` may close the client. Commands on a lane do not keep its own
/// connection alive, so the proxy may be early by half of the timeout.
fn was_idle(client: &Client, now: Duration) -> bool {
    let half = Duration::from_secs(1);
    now >= client.sent_at + half || client.woke_at.is_some_and(|at| now < at + half)
}
