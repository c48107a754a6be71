//! What the server has done for each client, and the checks that need to know it.

use std::{collections::BTreeMap, time::Duration};

use super::{World, blame::Touch};
use crate::{
    model::{Cause, Record, Write, owner_of, parse, sender_of},
    network::PROTECTED,
    twin::Claim,
};

/// How long the proxy may take to pass on the hang-up of a client that has given up waiting.
const HANG_UP_DELAY: Duration = Duration::from_millis(300);

/// The same for one that has only finished sending, and whose commands or TTLs it may still hold.
const HANG_UP_GRACE: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub struct Ledger {
    pub accounts: Vec<Account>,
    pub connections: BTreeMap<usize, Usage>,
    pub paused_at: Duration,
    pub deletes_checked: u64,
    /// Deletes that ran before their copies were saved: the database, the key and its DUMP.
    late_copies: Vec<(usize, String, String)>,
}

#[derive(Default)]
pub struct Account {
    pub writes: Vec<Ran>,
    /// The last connection, other than a lane, that carried a command of this client's.
    pub own: Option<usize>,
    pub touch: Option<Touch>,
    /// It was told that there is no connection for it.
    pub is_turned_away: bool,
    /// It hung up during a pause, and only these lanes may still run its writes.
    abandoned: Option<Vec<usize>>,
}

pub struct Ran {
    pub write: Write,
    connection: usize,
    offset: u64,
}

#[derive(Default)]
pub struct Usage {
    pub is_read_lane: bool,
    /// The client that knows its id.
    known_to: Option<usize>,
}

impl Ledger {
    pub fn add_client(&mut self) {
        self.accounts.push(Account::default());
    }
}

impl World<'_> {
    pub(super) fn handle_record(&mut self, record: Record) {
        match record {
            Record::Used { connection, owner, name } => self.handle_use(connection, owner, &name),
            Record::Wrote { connection, owner, write, offset } => {
                let account = &mut self.ledger.accounts[owner];
                let may_run = account.abandoned.as_ref().is_none_or(|it| it.contains(&connection));
                assert!(may_run, "{write:?} ran, though its client had left during a pause");
                account.writes.push(Ran { write, connection, offset });
            }
            Record::Deleted { db, key, dump } => self.check_copy(db, key, dump),
        }
    }

    pub(super) fn check_claim(&mut self, number: usize, claim: Claim) {
        let (server, twin) = (&self.network.server, &self.clients[number].twin);
        let account = &mut self.ledger.accounts[number];
        let writes = || account.writes.iter().take(twin.confirmed_writes);
        match claim {
            Claim::Id(id) => self.note_id(number, id - server.first_id),
            Claim::Durable => {
                let is_true = writes().all(|ran| ran.offset <= server.replicated());
                assert!(is_true, "WAIT told client {number} of replicas that lack its writes");
            }
            Claim::DurabilityUnknown => {
                // The replicas have every earlier write once they have a later one.
                let is_certain = |ran: &Ran| ran.offset > 0 && ran.write.command.starts_with("SET");
                let last = writes().rposition(is_certain).unwrap_or_default();
                let is_lost = |ran: &Ran| match server.connections[ran.connection].closed {
                    // The proxy hangs up on a lane whose writes a pause holds for departed clients.
                    None | Some(Cause::HungUp) => {
                        self.conditions.has_stalled && self.network.is_lane(ran.connection)
                    }
                    cause => cause == Some(Cause::Killed),
                };
                let is_true = self.conditions.is_capped
                    || twin.is_uncounted
                    || writes().skip(last).any(is_lost);
                assert!(is_true, "client {number} was refused WAIT, though no connection is gone");
            }
            Claim::NoConnection => self.check_turning_away(number),
        }
    }

    /// Call at the end of a pause. A lane may run a departed client's write only for the sake of
    /// another client that still waits on it.
    pub(super) fn note_abandoned_commands(&mut self) {
        let (now, server) = (self.network.now, &self.network.server);
        let has_left = |number: usize| {
            let client = &self.clients[number];
            let was_silent = client.has_given_up && !self.network.has_crossed_end(number);
            let delay = if was_silent { HANG_UP_DELAY } else { HANG_UP_GRACE };
            client.hung_up_at.is_some_and(|at| at > self.ledger.paused_at && at + delay < now)
        };
        let has_patient_client = |&lane: &usize| {
            let mut input = &server.connections[lane].input[..];
            let mut requests = std::iter::from_fn(|| {
                let (words, length) = parse(input)?;
                input = &input[length..];
                Some(words)
            });
            // A WAIT does not show whose it is. A client also waits for its own keys' TTLs.
            requests.any(|words| {
                let ttl_owner = || owner_of(words.get(1).filter(|_| words[0] == "PEXPIRE")?);
                let waiter = sender_of(&words).or_else(ttl_owner);
                words[0] == "WAIT" || waiter.is_some_and(|it| !has_left(it))
            })
        };
        let lanes = server.open().filter(|&at| self.network.is_lane(at));
        let lanes = Vec::from_iter(lanes.filter(has_patient_client));
        for number in Vec::from_iter((0..self.clients.len()).filter(|&number| has_left(number))) {
            self.ledger.accounts[number].abandoned = Some(lanes.clone());
        }
    }

    fn handle_use(&mut self, connection: usize, owner: usize, name: &str) {
        let usage = self.ledger.connections.entry(connection).or_default();
        let knower = usage.known_to.unwrap_or(owner);
        assert!(knower == owner, "client {owner} has the id that client {knower} was told");
        if self.network.is_lane(connection) {
            let is_read = matches!(name, "GET" | "LRANGE");
            let is_small = matches!(
                name,
                "SET" | "INCRBY" | "DEL" | "RENAME" | "RPUSH" | "PEXPIRE" | "EXISTS"
            );
            assert!(is_read || is_small, "{name} took a lane");
            usage.is_read_lane |= is_read;
            assert!(
                is_read || name == "EXISTS" || !usage.is_read_lane,
                "{name} shares a lane with reads"
            );
        } else {
            self.note_own_connection(owner, connection);
        }
    }

    fn note_id(&mut self, number: usize, connection: usize) {
        let usage = self.ledger.connections.entry(connection).or_default();
        let knower = *usage.known_to.get_or_insert(number);
        assert!(knower == number, "clients {knower} and {number} were told the same id");
        self.note_own_connection(number, connection);
    }

    fn note_own_connection(&mut self, number: usize, connection: usize) {
        for account in &mut self.ledger.accounts {
            account.own.take_if(|own| *own == connection);
        }
        self.ledger.accounts[number].own = Some(connection);
    }

    fn check_copy(&mut self, db: usize, key: String, dump: String) {
        let is_protected = self.scenario.proxy.has_undo && key.contains(PROTECTED);
        let twin = &self.clients[owner_of(&key).unwrap()].twin;
        if !is_protected || twin.may_be_uncounted() {
            return;
        }
        self.ledger.deletes_checked += 1;
        if !self.has_copy(db, &key, &dump) {
            // With no second connection, a watched transaction makes its own copies.
            let has_watched = twin.sent().iter().any(|sent| sent.name() == "WATCH");
            let may_be_late = has_watched && self.conditions.may_lack_connection();
            // So does one behind a SELECT that fails, which no second connection can follow.
            let may_be_late = may_be_late || twin.sent().iter().any(|sent| sent.line == "SELECT 2");
            assert!(may_be_late, "{key} was deleted from database {db} with no copy of {dump}");
            self.ledger.late_copies.push((db, key, dump));
        }
    }

    /// Call at the end. Such a copy comes with the reply to EXEC, and is lost with it or with the disk.
    pub(super) fn check_late_copies(&self) {
        for (db, key, dump) in &self.ledger.late_copies {
            let may_be_lost = self.may_be_cut_short(owner_of(key).unwrap())
                || self.conditions.disk_full.reaches(Duration::ZERO);
            assert!(self.has_copy(*db, key, dump) || may_be_lost, "{key} never got its copy");
        }
    }

    fn has_copy(&self, db: usize, key: &str, dump: &str) -> bool {
        let wanted = (Some(db as u32), key.as_bytes(), dump.as_bytes());
        self.network.undo_store.iter().any(|copy| (copy.db, &*copy.key, &*copy.payload) == wanted)
    }
}
