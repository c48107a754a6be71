//! Reads the settings that need a restart.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
};

use secrecy::{ExposeSecret, SecretString};

use super::{
    AuditConfig, ClusterConfig, HttpConfig, Mistake, Overrides, ProxyLimits, SentinelConfig,
    ServerConfig, TlsConfig, TlsIdentity, Topology, Upstream,
    address::{parse_host, parse_http, parse_listen, parse_server, parse_upstream},
    audit,
    table::{Parsed, Table},
    undo,
    units::{self, DAY, TERABYTE},
};
use crate::guard::Credentials;

/// Paths in the file are relative to `folder`.
pub fn read(top: &mut Table, overrides: &Overrides, folder: &Path) -> Parsed<ServerConfig> {
    let mut server = ServerConfig::default();
    top.set("listen", &mut server.listen, |text| Ok(parse_listen(text)?.relative_to(folder)))?;
    top.set("upstream", &mut server.upstream, |text| Ok(rooted(parse_upstream(text)?, folder)))?;
    top.set("workers", &mut server.workers, units::workers)?;
    top.set("protected_mode", &mut server.protected_mode, units::boolean)?;
    top.set("proxy_protocol", &mut server.proxy_protocol, units::boolean)?;
    top.set("reuse_port", &mut server.reuse_port, units::boolean)?;
    top.section("limits", |table| limits(table, &mut server.limits))?;
    server.audit = top.section("audit", |table| audit::read(table, overrides, folder))?;
    server.undo = top.section("undo", |table| undo::read(table, folder))?;
    server.http = top.section("http", |table| http(table, overrides))?;
    server.topology = topology(top, overrides, folder)?;
    apply(overrides, &mut server)?;
    server.tls = top.section("tls", |table| tls(table, &server, folder))?.unwrap_or_default();

    let uses_upstream = !overrides.sandbox && !matches!(server.topology, Topology::Sentinel(_));
    if uses_upstream && server.listen.intercepts(&server.upstream.address) {
        let (listen, upstream) = (&server.listen, &server.upstream.address);
        return Err(Mistake::new(format!(
            "listening on {listen} would make {upstream} the proxy itself"
        ))
        .help("`listen` is where apps connect, and `upstream` is where Redis is"));
    }
    Ok(server)
}

fn apply(overrides: &Overrides, server: &mut ServerConfig) -> Parsed<()> {
    if let Some(listen) = &overrides.listen {
        server.listen = listen.clone();
    }
    if let Some(url) = &overrides.upstream {
        server.upstream = parse_upstream(url.expose_secret())
            .map_err(|mistake| mistake.about("--upstream or RESPGUARD_UPSTREAM"))?;
    }
    server.workers = overrides.workers.unwrap_or(server.workers);
    server.protected_mode = overrides.protected_mode.unwrap_or(server.protected_mode);
    server.reuse_port = overrides.reuse_port.unwrap_or(server.reuse_port);
    if server.audit.is_none() {
        server.audit = overrides.audit.clone().map(AuditConfig::new);
    }
    if server.http.is_none() {
        let token = overrides.http_token.clone();
        server.http = overrides.http.map(|listen| HttpConfig { listen, token });
    }
    Ok(())
}

fn limits(table: &mut Table, limits: &mut ProxyLimits) -> Parsed<()> {
    // Places within a request are kept as 32-bit numbers.
    const LARGEST_REQUEST: u64 = 4095 << 20;
    let size = |largest| move |text: &str| Ok(units::size(text, 1024..=largest)? as usize);
    let count = |text: &str| units::number(text, 1..=i32::MAX as usize);
    let time = |text: &str| units::time(text, DAY);
    let session = &mut limits.session;
    table.set("clients", &mut limits.clients, count)?;
    table.set("request", &mut session.request.bytes, size(LARGEST_REQUEST))?;
    table.set("argument", &mut session.request.arg_bytes, size(LARGEST_REQUEST))?;
    table.set("arguments", &mut session.request.args, count)?;
    table.set("client_buffer", &mut session.client_buffer, size(TERABYTE))?;
    table.set("total_buffer", &mut limits.total_buffer, size(TERABYTE))?;
    table.set("connect_timeout", &mut limits.connect_timeout, time)?;
    table.set("drain_timeout", &mut limits.drain_timeout, time)
}

fn http(table: &mut Table, overrides: &Overrides) -> Parsed<HttpConfig> {
    let listen = overrides.http.or(table.get("listen", parse_http)?);
    let token = overrides.http_token.clone().or(table.get("token", secret)?);
    Ok(HttpConfig { listen: listen.ok_or_else(|| table.missing("listen"))?, token })
}

fn tls(table: &mut Table, server: &ServerConfig, folder: &Path) -> Parsed<TlsConfig> {
    let path = |text: &str| file(text, folder);
    let mut identity = |cert, key| match (table.get(cert, path)?, table.get(key, path)?) {
        (Some(cert), Some(key)) => Ok(Some(TlsIdentity { cert, key })),
        (Some(_), None) => Err(table.missing(key)),
        (None, Some(_)) => Err(table.missing(cert)),
        (None, None) => Ok(None),
    };
    let tls = TlsConfig {
        identity: identity("cert", "key")?,
        upstream_identity: identity("upstream_cert", "upstream_key")?,
        client_ca: table.get("client_ca", path)?,
        upstream_ca: table.get("upstream_ca", path)?,
    };
    table.refuse_others()?;
    if tls.client_ca.is_some() && tls.identity.is_none() {
        return Err(table.blame("client_ca", Mistake::new("`client_ca` needs `cert` and `key`")));
    }
    let sentinels_use_tls = matches!(&server.topology, Topology::Sentinel(config)
        if config.sentinels.iter().any(|sentinel| sentinel.tls));
    let for_upstream = (tls.upstream_ca.as_ref().map(|_| "upstream_ca"))
        .or(tls.upstream_identity.as_ref().map(|_| "upstream_cert"));
    match for_upstream {
        Some(field) if !server.upstream.tls && !sentinels_use_tls => {
            let unused = Mistake::new(format!("`{field}` is set, but the upstream is not TLS"));
            Err(table.blame(field, unused.help("start `upstream` with rediss://")))
        }
        _ => Ok(tls),
    }
}

fn topology(top: &mut Table, overrides: &Overrides, folder: &Path) -> Parsed<Topology> {
    let sentinel = top.section("sentinel", |table| {
        let primary = table.require("primary", units::line)?;
        let sentinels =
            table.list("sentinels", |text| Ok(rooted(parse_server(text, 26379)?, folder)))?;
        if sentinels.is_empty() {
            return Err(table.missing("sentinels"));
        }
        let login = login(table, overrides.sentinel_password.clone())?;
        Ok(SentinelConfig { primary, sentinels, login })
    })?;
    let cluster = top.section("cluster", |table| {
        Ok(ClusterConfig {
            announce: table.get("announce", parse_host)?,
            ports: table.get("ports", port_range)?.unwrap_or(7100..=7999),
            login: login(table, overrides.cluster_password.clone())?,
        })
    })?;
    match (sentinel, cluster) {
        (None, None) => Ok(Topology::Standalone),
        (Some(sentinel), None) => Ok(Topology::Sentinel(sentinel)),
        (None, Some(cluster)) => Ok(Topology::Cluster(cluster)),
        (Some(_), Some(_)) => {
            Err(top.blame("cluster", Mistake::new("[sentinel] and [cluster] exclude each other")))
        }
    }
}

fn login(table: &mut Table, variable: Option<SecretString>) -> Parsed<Option<Arc<Credentials>>> {
    let user = table.get("user", units::line)?;
    let Some(password) = variable.or(table.get("password", secret)?) else {
        return if user.is_some() { Err(table.missing("password")) } else { Ok(None) };
    };
    Ok(Some(Arc::new(Credentials {
        user: user.as_deref().unwrap_or("default").as_bytes().into(),
        password: password.expose_secret().as_bytes().to_vec().into(),
    })))
}

fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let port = |text| units::number(text, 1..=u16::MAX).ok();
    let range = text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| Mistake::new(r#"expected a range of ports, such as "7100-7999""#))
}

fn secret(text: &str) -> Parsed<SecretString> {
    units::line(text).map(|_| text.into())
}

pub fn file(text: &str, folder: &Path) -> Parsed<PathBuf> {
    let path = units::line(text).map_err(|_| Mistake::new("expected the path of a file"))?;
    Ok(folder.join(path))
}

fn rooted(server: Upstream, folder: &Path) -> Upstream {
    Upstream { address: server.address.relative_to(folder), ..server }
}
