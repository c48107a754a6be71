//! Follows the primary that the Sentinels name.
//!
//! Each Sentinel is watched by a task of its own, so one that hangs delays nothing.

mod responder;

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::responder::Responder;
use super::{FaultLog, HelloReply, POLL_PERIOD, send_hello, text};
use crate::{
    config::{Address, SentinelConfig, Upstream},
    proxy::{
        backend::{Backend, PortKind, Target},
        dialer::Dialer,
        endpoint::Endpoint,
        internal::InternalConnection,
    },
};

/// How long the first choice waits for every Sentinel, so that a stale one cannot win by answering first.
const FIRST_ROUND: Duration = Duration::from_millis(500);
/// The pause between checks while clients have no primary.
const RETRY_PERIOD: Duration = Duration::from_millis(200);

pub fn start(
    endpoint: &Arc<Endpoint>,
    config: &SentinelConfig,
    listen: Address,
    intake: &mut JoinSet<()>,
) -> Arc<Backend> {
    let shared = Arc::new(config.clone());
    let backend =
        Backend::new(endpoint.clone(), Target::Awaited, PortKind::Primary, move |reached, _| {
            Arc::new(Responder::new(shared.clone(), &listen, reached))
        });
    let (all_reports, reports) = watch::channel(vec![None; config.sentinels.len()]);
    for index in 0..config.sentinels.len() {
        let (endpoint, config, all_reports) =
            (endpoint.clone(), config.clone(), all_reports.clone());
        intake.spawn(SentinelPoller { endpoint, config, index, all_reports }.run());
    }
    let (endpoint, name) = (endpoint.clone(), config.primary.clone());
    intake.spawn(
        PrimaryTracker { endpoint, name, backend: backend.clone(), current: None }.run(reports),
    );
    backend
}

impl Dialer {
    /// Asks every Sentinel once where the primary is.
    pub async fn sentinel_primary(
        &self,
        config: &SentinelConfig,
        upstream_tls: bool,
    ) -> io::Result<Upstream> {
        let mut asking = JoinSet::new();
        for sentinel in config.sentinels.iter().cloned() {
            let (dialer, config) = (self.clone(), config.clone());
            asking.spawn(async move {
                let named = async {
                    let login = config.login.as_deref();
                    let mut connection =
                        InternalConnection::open(&dialer, &sentinel, login).await?;
                    ask(&mut connection, &config.primary, sentinel.tls || upstream_tls).await
                };
                named.await.map_err(|error| format!("Sentinel {}: {error}", sentinel.address))
            });
        }
        let reports: Vec<_> = asking.join_all().await.into_iter().map(Some).collect();
        let named_primaries: Vec<_> = reports.iter().flatten().flatten().collect();
        let primary = newest(&named_primaries, None).map(|named| named.primary.clone());
        primary.ok_or_else(|| io::Error::other(no_primary(&config.primary, &reports)))
    }
}

/// A Sentinel's latest answer, or why there is none. `None` until it has first been asked.
type Report = Option<Result<NamedPrimary, String>>;

#[derive(Debug, Clone, PartialEq, Eq)]
struct NamedPrimary {
    primary: Upstream,
    /// Rises with each failover.
    epoch: u64,
    /// The Sentinel, which has the server's password, saw it call itself a replica.
    seen_as_replica: bool,
}

struct SentinelPoller {
    endpoint: Arc<Endpoint>,
    config: SentinelConfig,
    index: usize,
    all_reports: watch::Sender<Vec<Report>>,
}

impl SentinelPoller {
    async fn run(self) {
        let mut fault_log = FaultLog::default();
        loop {
            let Err(error) = self.listen(&mut fault_log).await;
            let fault = format!("Sentinel {}: {error}", self.sentinel().address);
            fault_log.update(Some(fault.clone()));
            self.post(Err(fault));
            sleep(POLL_PERIOD).await;
        }
    }

    /// An event only prompts the next poll, so one that is lost costs a period at most.
    async fn listen(&self, fault_log: &mut FaultLog) -> io::Result<Infallible> {
        let login = self.config.login.as_deref();
        let open = || InternalConnection::open(&self.endpoint.dialer, self.sentinel(), login);
        let (mut commands, mut events) = (open().await?, open().await?);
        // A user who may not subscribe is left with polling.
        events.ask(&[b"SUBSCRIBE", b"+switch-master"]).await?;
        events.ask(&[b"SUBSCRIBE", b"+promoted-slave"]).await?;
        let tls = self.sentinel().tls || self.endpoint.config.upstream.tls;
        loop {
            self.post(Ok(ask(&mut commands, &self.config.primary, tls).await?));
            fault_log.update(None);
            timeout(POLL_PERIOD, events.await_push()).await.unwrap_or(Ok(()))?;
        }
    }

    fn post(&self, report: Result<NamedPrimary, String>) {
        let report = Some(report);
        self.all_reports.send_if_modified(|all_reports| {
            std::mem::replace(&mut all_reports[self.index], report.clone()) != report
        });
    }

    fn sentinel(&self) -> &Upstream {
        &self.config.sentinels[self.index]
    }
}

struct PrimaryTracker {
    endpoint: Arc<Endpoint>,
    name: String,
    backend: Arc<Backend>,
    /// The primary that clients are sent to.
    current: Option<NamedPrimary>,
}

impl PrimaryTracker {
    async fn run(mut self, mut all_reports: watch::Receiver<Vec<Report>>) {
        _ = timeout(
            FIRST_ROUND,
            all_reports.wait_for(|all_reports| all_reports.iter().all(Option::is_some)),
        )
        .await;
        loop {
            let reports = all_reports.borrow_and_update().clone();
            let round = async {
                self.follow(&reports).await;
                sleep(if self.current.is_some() { POLL_PERIOD } else { RETRY_PERIOD }).await;
            };
            // A new report ends the round, since checking a frozen primary takes longer than a failover.
            tokio::select! {
                Ok(()) = all_reports.changed() => {}
                () = round => {}
            }
        }
    }

    async fn follow(&mut self, reports: &[Report]) {
        let Some(named) = self.choose(reports).await else {
            return self.suspend(no_primary(&self.name, reports));
        };
        let address = &named.primary.address;
        match self.is_primary(&named).await {
            Ok(true) => {
                if self.backend.switch(Target::Server(Arc::new(named.primary.clone()))) {
                    tracing::info!("the primary {:?} is at {address}", self.name);
                }
                self.current = Some(named);
            }
            Ok(false) => {
                self.suspend(format!("{address} is not a primary, whatever the Sentinels say"))
            }
            // Only the Sentinels decide that it is down. Its open connections may still work.
            Err(_) if self.current.as_ref().is_some_and(|now| now.primary == named.primary) => {}
            Err(error) => self.suspend(format!("cannot reach the primary at {address}: {error}")),
        }
    }

    /// Keeps the present primary while it is one, if the Sentinels that knew of it are down.
    async fn choose(&self, reports: &[Report]) -> Option<NamedPrimary> {
        let named_primaries: Vec<_> = reports.iter().flatten().flatten().collect();
        let best = newest(&named_primaries, self.current.as_ref());
        if let (Some(best), Some(current)) = (best, &self.current)
            && best.epoch < current.epoch
            && named_primaries.len() < reports.len()
            && self.is_primary(current).await.unwrap_or(false)
        {
            return Some(current.clone());
        }
        best.or(self.current.as_ref()).cloned()
    }

    async fn is_primary(&self, named: &NamedPrimary) -> io::Result<bool> {
        Ok(match send_hello(&self.endpoint.dialer, &named.primary).await? {
            HelloReply::Open { is_primary, .. } => is_primary,
            HelloReply::NeedsLogin | HelloReply::Unclear => !named.seen_as_replica,
        })
    }

    fn suspend(&mut self, reason: String) {
        self.current = None;
        if self.backend.switch(Target::Missing(reason.clone())) {
            tracing::warn!("turning clients away: {reason}");
        }
    }
}

/// The latest epoch wins, then the most votes, then the primary that is in use.
fn newest<'a>(
    named_primaries: &[&'a NamedPrimary],
    current: Option<&NamedPrimary>,
) -> Option<&'a NamedPrimary> {
    named_primaries.iter().copied().max_by_key(|named| {
        let agrees = |other: &NamedPrimary| other.primary == named.primary;
        let votes = named_primaries.iter().filter(|other| agrees(other)).count();
        (named.epoch, votes, current.is_some_and(agrees), named.seen_as_replica)
    })
}

/// While it leads a failover, a Sentinel's MASTER pairs the new epoch with the old address. The
/// address is therefore asked for separately, and last, so that it is never older than the epoch.
async fn ask(
    connection: &mut InternalConnection,
    name: &str,
    tls: bool,
) -> io::Result<NamedPrimary> {
    let name = name.as_bytes();
    let state = connection.ask(&[b"SENTINEL", b"MASTER", name]).await?;
    let reply = connection.ask(&[b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", name]).await?;
    let (host, port) = match &reply {
        OwnedFrame::Array(pair) if pair.len() == 2 => (pair[0].as_str(), pair[1].as_str()),
        OwnedFrame::Error(error) => return Err(io::Error::other(error.clone())),
        _ => (None, None),
    };
    let is_same_server = (host, port) == (text(&state, "ip"), text(&state, "port"));
    let (Some(host), Some(port)) = (host, port.and_then(|port| port.parse().ok())) else {
        return Err(io::Error::other("it monitors no primary of that name"));
    };
    Ok(NamedPrimary {
        primary: Upstream { address: Address::Tcp { host: host.into(), port }, tls },
        epoch: text(&state, "config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0),
        seen_as_replica: is_same_server && text(&state, "role-reported") == Some("slave"),
    })
}

fn no_primary(name: &str, reports: &[Report]) -> String {
    let faults = reports.iter().flatten().filter_map(|report| report.as_ref().err());
    let faults: String = faults.map(|fault| format!("; {fault}")).collect();
    format!("no Sentinel has named the primary {name:?}{faults}")
}
