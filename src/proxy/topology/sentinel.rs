//! Follows the primary that the Sentinels name.
//!
//! Each Sentinel is watched by a task of its own, so one that hangs delays nothing.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Complaint, Greeting, POLL_PERIOD, greet, standalone, text};
use crate::{
    config::{Address, SentinelConfig, Upstream},
    proxy::{
        backend::{Backend, Target},
        dialer::Dialer,
        endpoint::Endpoint,
        internal::InternalConnection,
    },
};

/// How long the first choice waits for every Sentinel, lest a stale one win by answering first.
const FIRST_ROUND: Duration = Duration::from_millis(500);
/// The pause between checks while clients have no primary.
const RETRY_PERIOD: Duration = Duration::from_millis(200);

pub fn start(
    endpoint: &Arc<Endpoint>,
    config: &SentinelConfig,
    intake: &mut JoinSet<()>,
) -> Arc<Backend> {
    let backend = standalone::backend(endpoint, Target::Awaited);
    let (board, reports) = watch::channel(vec![None; config.sentinels.len()]);
    for index in 0..config.sentinels.len() {
        let (endpoint, config, board) = (endpoint.clone(), config.clone(), board.clone());
        intake.spawn(Watcher { endpoint, config, index, board }.run());
    }
    let (endpoint, name) = (endpoint.clone(), config.primary.clone());
    intake.spawn(Follower { endpoint, name, backend: backend.clone(), current: None }.run(reports));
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
                let claim = async {
                    let login = config.login.as_deref();
                    let mut connection =
                        InternalConnection::open(&dialer, &sentinel, login).await?;
                    ask(&mut connection, &config.primary, sentinel.tls || upstream_tls).await
                };
                claim.await.map_err(|error| format!("Sentinel {}: {error}", sentinel.address))
            });
        }
        let reports: Vec<_> = asking.join_all().await.into_iter().map(Some).collect();
        let claims: Vec<_> = reports.iter().flatten().flatten().collect();
        let primary = newest(&claims, None).map(|claim| claim.primary.clone());
        primary.ok_or_else(|| io::Error::other(no_primary(&config.primary, &reports)))
    }
}

/// A Sentinel's latest word, or why there is none. `None` until it has first been asked.
type Report = Option<Result<Claim, String>>;

#[derive(Debug, Clone, PartialEq, Eq)]
struct Claim {
    primary: Upstream,
    /// Rises with each failover.
    epoch: u64,
    /// The Sentinel, which has the server's password, saw it call itself a replica.
    seen_as_replica: bool,
}

struct Watcher {
    endpoint: Arc<Endpoint>,
    config: SentinelConfig,
    index: usize,
    board: watch::Sender<Vec<Report>>,
}

impl Watcher {
    async fn run(self) {
        let mut complaint = Complaint::default();
        loop {
            let Err(error) = self.listen(&mut complaint).await;
            let fault = format!("Sentinel {}: {error}", self.sentinel().address);
            complaint.update(Some(fault.clone()));
            self.post(Err(fault));
            sleep(POLL_PERIOD).await;
        }
    }

    /// An event only prompts the next question, so one that is lost costs a period at most.
    async fn listen(&self, complaint: &mut Complaint) -> io::Result<Infallible> {
        let login = self.config.login.as_deref();
        let open = || InternalConnection::open(&self.endpoint.dialer, self.sentinel(), login);
        let (mut questions, mut events) = (open().await?, open().await?);
        // A user who may not subscribe is left with polling.
        events.ask(&[b"SUBSCRIBE", b"+switch-master"]).await?;
        events.ask(&[b"SUBSCRIBE", b"+promoted-slave"]).await?;
        let tls = self.sentinel().tls || self.endpoint.config.upstream.tls;
        loop {
            self.post(Ok(ask(&mut questions, &self.config.primary, tls).await?));
            complaint.update(None);
            timeout(POLL_PERIOD, events.await_push()).await.unwrap_or(Ok(()))?;
        }
    }

    fn post(&self, report: Result<Claim, String>) {
        let report = Some(report);
        self.board.send_if_modified(|board| {
            std::mem::replace(&mut board[self.index], report.clone()) != report
        });
    }

    fn sentinel(&self) -> &Upstream {
        &self.config.sentinels[self.index]
    }
}

struct Follower {
    endpoint: Arc<Endpoint>,
    name: String,
    backend: Arc<Backend>,
    /// The primary that clients are sent to.
    current: Option<Claim>,
}

impl Follower {
    async fn run(mut self, mut board: watch::Receiver<Vec<Report>>) {
        _ = timeout(FIRST_ROUND, board.wait_for(|board| board.iter().all(Option::is_some))).await;
        loop {
            let reports = board.borrow_and_update().clone();
            let round = async {
                self.follow(&reports).await;
                sleep(if self.current.is_some() { POLL_PERIOD } else { RETRY_PERIOD }).await;
            };
            // News cuts a round short, since the check of a frozen primary would outlast a failover.
            tokio::select! {
                Ok(()) = board.changed() => {}
                () = round => {}
            }
        }
    }

    async fn follow(&mut self, reports: &[Report]) {
        let Some(claim) = self.choose(reports).await else {
            return self.suspend(no_primary(&self.name, reports));
        };
        let address = &claim.primary.address;
        match self.is_primary(&claim).await {
            Ok(true) => {
                if self.backend.switch(Target::Server(Arc::new(claim.primary.clone()))) {
                    tracing::info!("the primary {:?} is at {address}", self.name);
                }
                self.current = Some(claim);
            }
            Ok(false) => {
                self.suspend(format!("{address} is not a primary, whatever the Sentinels say"))
            }
            // Whether it is down is for the Sentinels to say; its clients may be doing fine.
            Err(_) if self.current.as_ref().is_some_and(|now| now.primary == claim.primary) => {}
            Err(error) => self.suspend(format!("cannot reach the primary at {address}: {error}")),
        }
    }

    /// The present primary outlasts the Sentinels that knew of it, for as long as it is one.
    async fn choose(&self, reports: &[Report]) -> Option<Claim> {
        let claims: Vec<_> = reports.iter().flatten().flatten().collect();
        let best = newest(&claims, self.current.as_ref());
        if let (Some(best), Some(current)) = (best, &self.current)
            && best.epoch < current.epoch
            && claims.len() < reports.len()
            && self.is_primary(current).await.unwrap_or(false)
        {
            return Some(current.clone());
        }
        best.or(self.current.as_ref()).cloned()
    }

    async fn is_primary(&self, claim: &Claim) -> io::Result<bool> {
        Ok(match greet(&self.endpoint.dialer, &claim.primary).await? {
            Greeting::Open { is_primary, .. } => is_primary,
            Greeting::NeedsLogin | Greeting::Unclear => !claim.seen_as_replica,
        })
    }

    fn suspend(&mut self, reason: String) {
        self.current = None;
        if self.backend.switch(Target::Missing(reason.clone())) {
            tracing::warn!("turning clients away: {reason}");
        }
    }
}

/// The latest epoch wins, then the most voices, then the primary that is in use.
fn newest<'a>(claims: &[&'a Claim], current: Option<&Claim>) -> Option<&'a Claim> {
    claims.iter().copied().max_by_key(|claim| {
        let agrees = |other: &Claim| other.primary == claim.primary;
        let voices = claims.iter().filter(|other| agrees(other)).count();
        (claim.epoch, voices, current.is_some_and(agrees), claim.seen_as_replica)
    })
}

/// While it leads a failover, a Sentinel's MASTER pairs the new epoch with the old address. The
/// address is therefore asked for apart, and last, so that it is never older than the epoch.
async fn ask(side: &mut InternalConnection, name: &str, tls: bool) -> io::Result<Claim> {
    let name = name.as_bytes();
    let state = side.ask(&[b"SENTINEL", b"MASTER", name]).await?;
    let answer = side.ask(&[b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", name]).await?;
    let (host, port) = match &answer {
        OwnedFrame::Array(pair) if pair.len() == 2 => (pair[0].as_str(), pair[1].as_str()),
        OwnedFrame::Error(error) => return Err(io::Error::other(error.clone())),
        _ => (None, None),
    };
    let is_same_server = (host, port) == (text(&state, "ip"), text(&state, "port"));
    let (Some(host), Some(port)) = (host, port.and_then(|port| port.parse().ok())) else {
        return Err(io::Error::other("it monitors no primary of that name"));
    };
    Ok(Claim {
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
