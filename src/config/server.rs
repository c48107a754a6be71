//! Reads the settings that need a restart.

use std::path::Path;

use super::{
    AuditConfig, EndpointConfig, HttpConfig, Overrides, ProxyLimits, ServerConfig,
    address::parse_http,
    audit, fleet,
    table::{Parsed, TomlTable},
    undo,
    units::{self, DAY, TERABYTE},
};

/// Paths in the file are relative to `folder`.
pub fn read(
    top: &mut TomlTable,
    endpoints: Vec<EndpointConfig>,
    overrides: &Overrides,
    folder: &Path,
) -> Parsed<ServerConfig> {
    let mut server = ServerConfig { endpoints, ..ServerConfig::default() };
    top.set("workers", &mut server.workers, units::workers)?;
    top.set("reuse_port", &mut server.reuse_port, units::boolean)?;
    if let Some(memory) = overrides.memory_limit {
        fit_buffers(&mut server.limits, memory);
    }
    top.section("limits", |table| limits(table, &mut server.limits))?;
    server.audit =
        top.section("audit", |table| audit::read(table, overrides.audit.clone(), folder))?;
    server.undo = top.section("undo", |table| undo::read(table, folder))?;
    server.http = top.section("http", |table| http(table, overrides))?;
    server.fleet = top.section("fleet", |table| fleet::read(table, overrides, folder))?;
    apply(overrides, &mut server);
    Ok(server)
}

fn apply(overrides: &Overrides, server: &mut ServerConfig) {
    server.workers = overrides.workers.unwrap_or(server.workers);
    server.reuse_port = overrides.reuse_port.unwrap_or(server.reuse_port);
    // What happens to a throwaway server must not count for the real one's fleet.
    server.fleet.take_if(|_| overrides.sandbox);
    if server.audit.is_none() {
        server.audit = overrides.audit.clone().map(AuditConfig::new);
    }
    if server.http.is_none() {
        let token = overrides.http_token.clone();
        server.http = overrides.http.map(|listen| HttpConfig { listen, token, key_shapes: true });
    }
}

/// Leaves half of the memory for the proxy's own tables and for the sockets' kernel buffers.
fn fit_buffers(limits: &mut ProxyLimits, memory: u64) {
    let part = |divisor: u64| ((memory / divisor) >> 20).max(1) << 20;
    let lower = |limit: usize, divisor| part(divisor).min(limit as u64) as usize;
    limits.total_buffer = lower(limits.total_buffer, 2);
    limits.session.client_buffer = lower(limits.session.client_buffer, 4);
}

fn limits(table: &mut TomlTable, limits: &mut ProxyLimits) -> Parsed<()> {
    // Offsets within a request are stored as 32-bit numbers.
    const LARGEST_REQUEST: u64 = 4095 << 20;
    let size = |largest| move |text: &str| Ok(units::size(text, 1024..=largest)? as usize);
    let count = |text: &str| units::number(text, 1..=i32::MAX as usize);
    let time = |text: &str| units::time(text, DAY);
    let session = &mut limits.session;
    table.set("clients", &mut limits.clients, count)?;
    limits.upstream_connections = table.get("upstream_connections", count)?;
    table.set("request", &mut session.request.bytes, size(LARGEST_REQUEST))?;
    table.set("argument", &mut session.request.arg_bytes, size(LARGEST_REQUEST))?;
    table.set("arguments", &mut session.request.args, count)?;
    table.set("client_buffer", &mut session.client_buffer, size(TERABYTE))?;
    table.set("total_buffer", &mut limits.total_buffer, size(TERABYTE))?;
    table.set("connect_timeout", &mut limits.connect_timeout, time)?;
    table.set("drain_timeout", &mut limits.drain_timeout, time)
}

fn http(table: &mut TomlTable, overrides: &Overrides) -> Parsed<HttpConfig> {
    let listen = overrides.http.or(table.get("listen", parse_http)?);
    let token = overrides.http_token.clone().or(table.get("token", units::secret)?);
    let key_shapes = table.get("keys", |text| units::AUDIT_KEYS.parse(text))?.unwrap_or(true);
    Ok(HttpConfig { listen: listen.ok_or_else(|| table.missing("listen"))?, token, key_shapes })
}
