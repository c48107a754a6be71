//! The validated configuration.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use super::{Address, AuditConfig, FleetConfig, UndoConfig, Upstream};
use crate::{
    guard::{Credentials, Policy},
    session::Limits,
};

#[derive(Debug)]
pub struct Config {
    pub server: ServerConfig,
    /// The first endpoint's policy. Policies are the part that a reload replaces.
    pub policy: Policy,
    /// The policies of the other endpoints, in order. Each has its own rule state.
    pub other_policies: Vec<Policy>,
}

/// The settings that need a restart.
#[derive(Debug, Clone, PartialEq)]
pub struct ServerConfig {
    /// At least one.
    pub endpoints: Vec<EndpointConfig>,
    pub workers: usize,
    /// Share the port with another process that asks for the same, to take over from it.
    pub reuse_port: bool,
    pub limits: ProxyLimits,
    pub audit: Option<AuditConfig>,
    pub undo: Option<UndoConfig>,
    pub http: Option<HttpConfig>,
    pub fleet: Option<FleetConfig>,
}

/// One listening address and the server behind it.
#[derive(Debug, Clone, PartialEq)]
pub struct EndpointConfig {
    /// `None` for the endpoint that the top level of the file describes.
    pub name: Option<Arc<str>>,
    pub listen: Address,
    pub upstream: Upstream,
    pub protected_mode: bool,
    /// Every connection starts with a PROXY protocol header.
    pub proxy_protocol: bool,
    pub tls: TlsConfig,
    pub topology: Topology,
    /// The proxy's own login. It is used only for read-only checks, never for a client's command.
    pub login: Option<Arc<Credentials>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProxyLimits {
    pub session: Limits,
    pub clients: usize,
    /// The most connections that are kept open to one server.
    pub upstream_connections: Option<usize>,
    /// The most bytes that may be buffered for all clients together.
    pub total_buffer: usize,
    /// For opening an upstream connection, and for a client's TLS or PROXY handshake.
    pub connect_timeout: Duration,
    /// How long work in flight may take after SIGTERM.
    pub drain_timeout: Duration,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct TlsConfig {
    /// Shown to clients; turns TLS on for them.
    pub identity: Option<TlsIdentity>,
    /// Clients must show a certificate that this CA signed.
    pub client_ca: Option<PathBuf>,
    /// Trusted for the upstream, instead of the system's roots.
    pub upstream_ca: Option<PathBuf>,
    pub upstream_identity: Option<TlsIdentity>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TlsIdentity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub enum Topology {
    #[default]
    Standalone,
    Sentinel(SentinelConfig),
    Cluster(ClusterConfig),
}

#[derive(Debug, Clone, PartialEq)]
pub struct SentinelConfig {
    /// The name under which the Sentinels know the primary.
    pub primary: String,
    pub sentinels: Vec<Upstream>,
    /// What a client that asks for the primary is told; by default, where it reached the proxy.
    pub announce: Option<Address>,
    /// Used only to ask where the servers are, never for a client.
    pub login: Option<Arc<Credentials>>,
}

/// The endpoint's upstream is the node from which the others are discovered.
#[derive(Debug, Clone, PartialEq)]
pub struct ClusterConfig {
    /// The host that clients are told; by default the one on which they reached the proxy.
    pub announce: Option<String>,
    /// The ports from which each node gets its own.
    pub ports: std::ops::RangeInclusive<u16>,
    /// Used only to ask where the servers are, never for a client.
    pub login: Option<Arc<Credentials>>,
}

#[derive(Debug, Clone)]
pub struct HttpConfig {
    pub listen: SocketAddr,
    pub token: Option<secrecy::SecretString>,
    /// Hot keys are listed by their shapes, and not by their names.
    pub key_shapes: bool,
}

impl Config {
    /// The policy of each endpoint, in order.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        std::iter::once(&self.policy).chain(&self.other_policies)
    }
}

impl ServerConfig {
    /// The settings in which the two differ, by their names in the file.
    pub fn changed_settings(&self, other: &Self) -> Vec<&'static str> {
        // No `..` here, so that a new setting cannot be forgotten.
        let Self { endpoints, workers, reuse_port, limits, audit, undo, http, fleet } = self;
        let mut differences = match (&endpoints[..], &other.endpoints[..]) {
            ([old], [new]) if old.name.is_none() && new.name.is_none() => old.differences(new),
            (old, new) => vec![("[[endpoint]]", old != new)],
        };
        let address = |http: &Option<HttpConfig>| http.as_ref().map(|http| http.listen);
        differences.extend([
            ("workers", *workers != other.workers),
            ("reuse_port", *reuse_port != other.reuse_port),
            ("[limits]", *limits != other.limits),
            ("[audit]", *audit != other.audit),
            ("[undo]", *undo != other.undo),
            ("[http] listen", address(http) != address(&other.http)),
            ("[fleet]", *fleet != other.fleet),
        ]);
        differences.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }
}

impl EndpointConfig {
    /// Whether any connection to a server or a Sentinel uses TLS.
    pub fn dials_tls(&self) -> bool {
        self.upstream.tls
            || matches!(&self.topology, Topology::Sentinel(config)
                if config.sentinels.iter().any(|sentinel| sentinel.tls))
    }

    fn differences(&self, other: &Self) -> Vec<(&'static str, bool)> {
        let Self {
            name: _,
            login: _,
            listen,
            upstream,
            protected_mode,
            proxy_protocol,
            tls,
            topology,
        } = self;
        let topology_section = match (topology, &other.topology) {
            (Topology::Cluster(_), _) | (_, Topology::Cluster(_)) => "[cluster]",
            _ => "[sentinel]",
        };
        vec![
            ("listen", *listen != other.listen),
            ("upstream", *upstream != other.upstream),
            ("protected_mode", *protected_mode != other.protected_mode),
            ("proxy_protocol", *proxy_protocol != other.proxy_protocol),
            ("[tls]", *tls != other.tls),
            (topology_section, *topology != other.topology),
        ]
    }
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            endpoints: vec![EndpointConfig::default()],
            workers: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
            reuse_port: false,
            limits: ProxyLimits {
                session: Limits::default(),
                clients: 10_000,
                upstream_connections: None,
                total_buffer: 4 << 30,
                connect_timeout: Duration::from_secs(5),
                drain_timeout: Duration::from_secs(20),
            },
            audit: None,
            undo: None,
            http: None,
            fleet: None,
        }
    }
}

impl Default for EndpointConfig {
    fn default() -> Self {
        let loopback = |port| Address::Tcp { host: "127.0.0.1".into(), port };
        Self {
            name: None,
            listen: loopback(6380),
            upstream: Upstream { address: loopback(6379), tls: false },
            protected_mode: true,
            proxy_protocol: false,
            tls: TlsConfig::default(),
            topology: Topology::Standalone,
            login: None,
        }
    }
}

impl HttpConfig {
    /// Whether only this machine can connect.
    pub fn is_loopback(&self) -> bool {
        self.listen.ip().to_canonical().is_loopback()
    }
}

impl PartialEq for HttpConfig {
    fn eq(&self, other: &Self) -> bool {
        use secrecy::ExposeSecret;
        (self.listen, self.key_shapes) == (other.listen, other.key_shapes)
            && self.token.as_ref().map(ExposeSecret::expose_secret)
                == other.token.as_ref().map(ExposeSecret::expose_secret)
    }
}
