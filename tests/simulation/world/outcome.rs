//! The checks at the end of a run.

use super::{Tally, World};
use crate::{
    model::{APP_TTL, DATABASES, Write, owner_of, summary},
    network::Worker,
    scenario::{Fault, POLICY_TTL},
    script::OLD_KEY,
    twin::Sent,
};

impl World<'_> {
    pub(super) fn check_outcome(mut self) -> Tally {
        self.check_late_copies();
        for number in 0..self.clients.len() {
            let may_be_short = self.may_be_cut_short(number);
            let client = &mut self.clients[number];
            // The client has not seen whether these faults met its last commands.
            let spells = [self.conditions.busy, self.conditions.disk_full];
            let may_differ = client.twin.unconfirmed().iter().any(|sent| {
                spells.iter().any(|spell| spell.reaches(sent.at))
                    || (sent.line.contains("AUTH") && self.conditions.has_changed_password())
                    || (sent.name() == "EXEC" && self.conditions.may_lack_connection())
            });
            client.twin.finish(&self.conditions);
            let is_whole = self.check_writes(number, may_be_short, may_differ);
            self.check_audit(number, may_be_short);
            self.check_old_key(number);
            if is_whole {
                self.check_keys(number, may_be_short);
            }
        }
        for (number, worker) in self.network.workers.iter().enumerate() {
            assert_eq!(worker.buffered(), 0, "bytes are left in a worker");
            assert!(!self.network.has_sockets(number), "a socket was never closed");
        }
        self.tally()
    }

    /// Returns whether the same writes ran as on the twin.
    fn check_writes(&self, number: usize, may_be_short: bool, may_differ: bool) -> bool {
        let twin = &self.clients[number].twin;
        let ran: Vec<&Write> =
            self.ledger.accounts[number].writes.iter().map(|it| &it.write).collect();
        let same = ran.iter().zip(&twin.writes).take_while(|(ran, asked)| **ran == *asked).count();
        let (got, expected) = (ran.get(same), twin.writes.get(same));
        let may_end_here =
            same >= twin.confirmed_writes && (may_differ || (may_be_short && got.is_none()));
        assert!(
            got.copied() == expected || may_end_here,
            "for client {number}, {got:?} ran and not {expected:?}"
        );
        if got.is_some() {
            let mut sent =
                twin.sent().iter().map(|it| summary(&Vec::from_iter(it.line.split(' '))));
            let is_in_order = ran.iter().all(|write| sent.any(|line| line == write.command));
            assert!(is_in_order, "a write of client {number} ran twice or out of turn");
        }
        got.copied() == expected
    }

    fn check_audit(&self, number: usize, may_be_short: bool) {
        let client = &self.clients[number];
        let audited = self.network.workers[client.worker].audited.get(&(number as u64));
        let audited = audited.copied().unwrap_or_default();
        let count = |commands: &[Sent]| commands.iter().filter(|it| !it.line.is_empty()).count();
        let (most, confirmed) = (count(client.twin.sent()), count(client.twin.confirmed()));
        let least = if may_be_short { confirmed } else { most };
        let is_right = (least..=most).contains(&audited) || !self.scenario.proxy.audits;
        assert!(is_right, "{audited} of client {number}'s {most} commands were audited");
    }

    /// No TTL is attached for a write that has not run, unless the proxy cannot know that.
    fn check_old_key(&self, number: usize) {
        let (key, account) = (format!("{OLD_KEY}{number}"), &self.ledger.accounts[number]);
        let mut databases = self.network.server.keyspace.databases.iter();
        let has_ttl = databases.any(|keys| keys.get(&key).is_some_and(|it| it.expiry.is_some()));
        let has_run = account.writes.iter().any(|ran| ran.write.command.contains(&key));
        let is_unknown = self.may_be_cut_short(number) && !account.is_turned_away;
        assert!(!has_ttl || has_run || is_unknown, "{key} has a TTL, and was never written");
    }

    fn check_keys(&self, number: usize, may_be_short: bool) {
        let (twin, account) = (&self.clients[number].twin, &self.ledger.accounts[number]);
        let has_failed =
            self.network.workers[self.clients[number].worker].counters().ttls_failed > 0;
        // A client's own connection stays logged in, and is free for TTLs unless it has state.
        let keeps_login = self.scenario.faults == [Fault::ChangePassword]
            && !(self.conditions.is_capped || self.conditions.has_lost_connection)
            && twin.sent().iter().skip(2).all(Sent::is_plain);
        let may_lack_connection = self.conditions.may_lack_connection() && !keeps_login;
        // A TTL may be missing only for a reason, and then the proxy must have said so.
        let may_fail = twin.may_be_uncounted()
            || (has_failed && (may_lack_connection || twin.may_lack_rights()))
            || (may_be_short && account.touch.is_some());
        for db in 0..DATABASES {
            let is_checked = |key: &str| {
                owner_of(key) == Some(number) && !key.starts_with("jobs:") && !key.contains("brief")
            };
            for (key, expected) in
                twin.keyspace().databases[db].iter().filter(|it| is_checked(it.0))
            {
                let entry = self.network.server.keyspace.databases[db].get(key);
                let entry = entry.filter(|entry| entry.value == expected.value);
                let entry = entry.unwrap_or_else(|| panic!("{key} in database {db} is wrong"));
                let [ttl, apps_ttl] = [entry, expected].map(|it| it.expiry.map(|(ttl, _)| ttl));
                let is_written = !key.starts_with(OLD_KEY)
                    || twin.writes.iter().any(|it| it.db == db && it.command.contains(key));
                let is_covered =
                    self.scenario.has_ttl_policy && key.starts_with("cache:") && is_written;
                let is_right = match (apps_ttl, ttl) {
                    (Some(_), _) => ttl == apps_ttl,
                    (None, None) => !is_covered || may_fail,
                    (None, Some(ttl)) => {
                        (POLICY_TTL..APP_TTL).contains(&ttl) && (is_covered || may_fail)
                    }
                };
                assert!(
                    is_right,
                    "{key} in database {db} has the TTL {ttl:?}; the app gave {apps_ttl:?}"
                );
            }
        }
    }

    fn tally(&self) -> Tally {
        let sum = |count: fn(&Worker) -> u64| self.network.workers.iter().map(count).sum();
        let touched = self.ledger.accounts.iter().filter(|account| account.touch.is_some());
        [
            ("clients", self.clients.len() as u64),
            ("clients touched by a fault", touched.count() as u64),
            ("commands", self.clients.iter().map(|it| it.twin.sent().len() as u64).sum()),
            ("commands on lanes", sum(|it| it.counters().shared_commands)),
            ("connections reclaimed", sum(|it| it.counters().connections_reclaimed)),
            ("TTLs attached", sum(|it| it.counters().ttls_attached)),
            ("KEYS walks", sum(|it| it.counters().walks_finished)),
            ("deletes with a copy", self.ledger.deletes_checked),
        ]
    }
}
