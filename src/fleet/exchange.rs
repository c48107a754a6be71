//! The rounds in which a proxy writes its state to the store and reads that of the others.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    io,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{
    Fleet, Member, ReplicaStatus,
    history::Listing,
    replicas::{MAX_SILENCE, Replica, Replicas},
    shares,
    store::{Connection, Hash, Store},
};
use crate::{
    guard::{SharedBudget, Shares, Tallies},
    observe::traffic::Overview,
};

/// The time between rounds for findings and traffic, and between signs of life.
const SLOW: Duration = Duration::from_secs(1);
/// The time between rounds for budgets, while a rule limits commands by one.
const FAST: Duration = Duration::from_millis(50);
/// A large fleet has rounds less often, so that neither kind of round moves more than this.
const BYTES_PER_SECOND: f64 = 2e6;

/// A round may be dropped at any point, since the next one starts from what the store has.
pub struct Exchange {
    fleet: Arc<Fleet>,
    id: String,
    member: Member,
    own: Replica,
    others: Replicas,
    /// Since when the store has taken this proxy's writes.
    connected: Option<Instant>,
}

/// The recent figures of one running proxy.
#[derive(Serialize, Deserialize)]
struct Report {
    traffic: Overview,
    /// By the rule's name.
    tallies: BTreeMap<String, Tallies>,
}

impl Exchange {
    pub fn new(fleet: Arc<Fleet>, member: Member) -> Self {
        let description = member.describe();
        let (time, claims, period) = Default::default();
        let own = Replica { description, time, has_stopped: false, claims, period };
        let id = fleet.history.lock().replica().to_owned();
        let exchange =
            Self { fleet, id, member, own, others: Replicas::default(), connected: None };
        exchange.list_replicas();
        exchange
    }

    /// Has rounds until one fails.
    pub async fn run(&mut self, store: &mut Store<impl Connection>) -> io::Result<Infallible> {
        let mut slow_round = Instant::now();
        loop {
            self.exchange_claims(store).await?;
            let is_limiting = self.member.has_limits();
            let pause = paced(if is_limiting { FAST } else { SLOW / 2 }, store.take_bytes());
            if Instant::now() >= slow_round {
                self.exchange_findings(store).await?;
                self.exchange_reports(store).await?;
                self.succeeded();
                slow_round = Instant::now() + paced(SLOW, store.take_bytes());
            }
            // A longer pause would make the others think that this proxy has stopped.
            tokio::time::sleep(pause.min(SLOW)).await;
        }
    }

    /// Writes the last counts, and lets the others have this proxy's shares.
    pub async fn leave(&mut self, store: &mut Store<impl Connection>) -> io::Result<()> {
        self.own.has_stopped = true;
        self.exchange_claims(store).await?;
        self.exchange_findings(store).await
    }

    /// Notes a failure of the store. Shares, findings and tallies stay as they were last read.
    pub fn failed(&mut self, error: &io::Error) {
        self.connected = None;
        self.fleet.traffic.lock().clear();
        // A reload may have brought a budget that has no shares yet.
        let proxies = self.others.running().count() as u32 + 1;
        let lacks_shares = |budget: &&dyn SharedBudget| proxies > 1 && budget.shares().is_none();
        self.member.for_each_rule(|_, rule| {
            if let Some(budget) = rule.check.budget().filter(lacks_shares) {
                budget.set_shares(Shares::equal(budget.rate(), proxies));
            }
        });
        let mut status = self.fleet.status.lock();
        if status.error.replace(error.to_string()).is_none() {
            let store = &status.store;
            tracing::warn!(%store, "carrying on without the fleet's store: {error}");
        }
    }

    async fn exchange_claims(&mut self, store: &mut Store<impl Connection>) -> io::Result<()> {
        let (now, mut replicas) = store.read_replicas::<Replica>().await?;
        let stored = replicas.extract_if(.., |(id, _)| *id == self.id).last().map(|(_, own)| own);
        let is_first = self.own.time.is_zero();
        if self.connected.is_none() {
            self.others.resume(now);
        }
        let ended = self.others.update(now, replicas);
        // A store that is full can still be read, but a share must not change unless the others
        // can learn of it.
        if self.connected.is_some() || is_first || self.own.has_stopped {
            self.divide_budgets();
        }
        self.own.time = now;
        let is_stored = stored.is_some_and(|it| it.claims == self.own.claims && it.age(now) < SLOW);
        if !is_stored || self.connected.is_none() || self.own.has_stopped {
            self.own.description = self.member.describe();
            store.write(Hash::Replicas, &self.id, &self.own).await?;
        }
        self.connected.get_or_insert_with(Instant::now);
        store.remove(Hash::Replicas, ended).await
    }

    fn divide_budgets(&mut self) {
        let previous = std::mem::take(&mut self.own.claims);
        self.own.period = Duration::ZERO;
        self.member.for_each_rule(|name, rule| {
            let Some(budget) = rule.check.budget() else { return };
            let (name, period) = (name.to_string(), budget.rate().period);
            let previous = previous.get(&name).map_or(&[][..], Vec::as_slice);
            let others = self.others.claims(&name, period);
            let claims = shares::divide(budget, previous, &others, Instant::now());
            if !claims.is_empty() {
                self.own.claims.insert(name, claims);
                self.own.period = self.own.period.max(period);
            }
        });
    }

    async fn exchange_findings(&self, store: &mut Store<impl Connection>) -> io::Result<()> {
        let listing = Listing::new(&store.fields(Hash::Findings).await?);
        let mut history = self.fleet.history.lock().clone();
        for field in history.unread(&listing) {
            store.read(Hash::Findings, &field).await?.into_iter().for_each(|it| history.add(it));
        }
        history.set_own(self.member.telemetry.findings.snapshot(), self.others.now);
        *self.fleet.history.lock() = history.clone();

        store.remove(Hash::Findings, history.outdated(&listing)).await?;
        let mut records = history.unwritten(&listing);
        // After an outage the others need a moment to show that they run, and to write again.
        if self.connected.is_some_and(|since| since.elapsed() > MAX_SILENCE) {
            let past = history.next_past(&self.running(), self.others.now, SystemTime::now());
            records.extend(past.map(Arc::new));
        }
        for record in records {
            store.write(Hash::Findings, &record.field(), &record).await?;
        }
        Ok(())
    }

    async fn exchange_reports(&self, store: &mut Store<impl Connection>) -> io::Result<()> {
        let mut traffic = self.member.telemetry.traffic.overview(SystemTime::now());
        traffic.hot_keys.iter_mut().for_each(|row| row.item.key = None);
        let mut own = Report { traffic, tallies: BTreeMap::new() };
        self.member.for_each_rule(|name, rule| {
            let tallies = rule.check.tallies(Instant::now());
            own.tallies.extend(tallies.map(|tallies| (name.to_string(), tallies)));
        });
        let mut reports = store.swap_reports((&self.id, &own), &self.running()).await?;
        self.member.for_each_rule(|name, rule| {
            let others = reports.iter_mut().filter_map(|it| it.tallies.remove(&name.to_string()));
            rule.check.set_other_tallies(others.collect());
        });
        *self.fleet.traffic.lock() = reports.into_iter().map(|report| report.traffic).collect();
        Ok(())
    }

    fn succeeded(&self) {
        self.list_replicas();
        let mut status = self.fleet.status.lock();
        let is_first = status.last_exchange.replace(SystemTime::now()).is_none();
        if status.error.take().is_some() || is_first {
            let (store, replicas) = (&status.store, status.replicas.len());
            tracing::info!(%store, replicas, "joined the fleet {}", status.name);
        }
    }

    fn list_replicas(&self) {
        let all = self.others.running().chain([(&self.id, &self.own)]);
        let mut replicas: Vec<_> = all
            .map(|(id, it)| ReplicaStatus {
                description: it.description.clone(),
                is_this: *id == self.id,
            })
            .collect();
        replicas.sort_by_key(|replica| replica.description.started);
        self.fleet.status.lock().replicas = replicas;
    }

    /// The ids of the other proxies that run.
    fn running(&self) -> Vec<String> {
        self.others.running().map(|(id, _)| id.clone()).collect()
    }
}

fn paced(pause: Duration, bytes: usize) -> Duration {
    pause.max(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND))
}
