//! Keeps this proxy connected to the fleet's store.

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::Context as _;
use bytes::BytesMut;
use redis_protocol::resp2::{decode::decode, types::OwnedFrame};
use tokio::{runtime, sync::oneshot};

use super::{
    dialer::{Dialer, within},
    environment::Environment,
    internal::InternalConnection,
    tls::Tls,
};
use crate::{
    config::{Address, FleetConfig},
    fleet::{Connection, Exchange, Fleet, Member, Request, Store},
    resp::encode_request,
};

/// For a connection, for each answer, and for all of the last round.
const TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// The thread that exchanges with the store.
pub struct Membership {
    pub fleet: Arc<Fleet>,
    leave: oneshot::Sender<()>,
    has_left: oneshot::Receiver<()>,
}

struct Link {
    config: FleetConfig,
    tls: Arc<Tls>,
    exchange: Exchange,
}

impl Membership {
    /// It does not wait for the store. `listen` is the address of the first endpoint.
    pub fn start(env: &Environment, config: FleetConfig, listen: &Address) -> anyhow::Result<Self> {
        let tls = Tls::for_fleet(&config).context("check `ca` under [fleet]")?;
        let policies = env.endpoints.iter().map(|it| (it.config.name.clone(), it.policy.clone()));
        let member = Member {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            listen: listen.to_string(),
            started: SystemTime::now(),
            telemetry: env.outputs.telemetry.clone(),
            policies: policies.collect(),
        };
        let fleet = Fleet::new(&config);
        let exchange = Exchange::new(fleet.clone(), member);
        let mut link = Link { config, tls: Arc::new(tls), exchange };
        let ((leave, must_leave), (left, has_left)) = (oneshot::channel(), oneshot::channel());
        let rounds = async move {
            tokio::select! {
                () = link.stay() => {}
                _ = must_leave => {}
            }
            if let Err(error) = within(TIMEOUT, link.leave()).await {
                tracing::warn!("the fleet's store did not get the last findings: {error}");
            }
            _ = left.send(());
        };
        // A large round takes a while, and on a shared thread it would hold up clients' handshakes.
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        thread::Builder::new().name("fleet".into()).spawn(move || runtime.block_on(rounds))?;
        Ok(Self { fleet, leave, has_left })
    }

    /// Waits for a last round, so that the fleet has all of this proxy's findings.
    pub async fn leave(self) {
        _ = self.leave.send(());
        _ = self.has_left.await;
    }
}

impl Link {
    async fn stay(&mut self) {
        loop {
            let Err(error) = match self.connect().await {
                Ok(mut store) => self.exchange.run(&mut store).await,
                Err(error) => Err(error),
            };
            self.exchange.failed(&error);
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn leave(&mut self) -> io::Result<()> {
        let mut store = self.connect().await?;
        self.exchange.leave(&mut store).await
    }

    async fn connect(&self) -> io::Result<Store<InternalConnection>> {
        self.tls.reload_if_changed().transpose().map_err(io::Error::other)?;
        let dialer = Dialer::new(self.tls.clone(), TIMEOUT);
        let FleetConfig { store, name, login, .. } = &self.config;
        Ok(Store::new(InternalConnection::open(&dialer, store, login.as_deref()).await?, name))
    }
}

impl Connection for InternalConnection {
    async fn pipeline(&mut self, requests: &[Request]) -> io::Result<Vec<OwnedFrame>> {
        let (mut bytes, mut ends) = (BytesMut::new(), Vec::new());
        requests.iter().for_each(|request| encode_request(&mut bytes, request));
        self.send(&mut bytes).await?;
        self.receive(requests.len(), &mut bytes, &mut ends).await?;
        let reply = |start: usize| decode(&bytes[start..]).ok().flatten().map(|(frame, _)| frame);
        let replies = [0].into_iter().chain(ends).take(requests.len()).map(reply);
        replies.collect::<Option<_>>().ok_or_else(|| io::Error::other("the answer is not RESP"))
    }
}
