//! `respguard check`: validates the configuration and prints what it comes to.

use std::{path::Path, process::ExitCode};

use bstr::BStr;
use humantime::format_duration;

use super::{
    flags::ServeFlags,
    page::{Page, coloured, dimmed},
};
use crate::{
    config::{
        AuditConfig, Config, EndpointConfig, HttpConfig, ProxyLimits, ServerConfig, TlsConfig,
        Topology, Upstream, is_stdio, outline,
        units::{AUDIT_LEVELS, MODES, SHARES, show_size},
    },
    guard::{Action, ActiveRule, Policy, TtlPolicy},
    observe::printable,
};

pub fn main(flags: &ServeFlags) -> anyhow::Result<ExitCode> {
    let source = flags.source();
    let Config { server, policy, .. } = source.load()?;
    let mut page = Page::default();
    match &source.file {
        Some(file) => page.verbatim(0, format_args!("{} is valid.", file.display())),
        None => page.verbatim(0, "There is no configuration file, so the defaults apply."),
    }
    page.heading("Server");
    page.facts(server_facts(&server, &policy));
    page.heading("Rules");
    page.table(policy.rules().iter().map(rule_row));
    page.heading("TTL policies");
    page.table(policy.ttls.all().iter().map(ttl_row));
    if let Some(caveat) = ttl_caveat(&policy) {
        page.paragraph(2, dimmed(caveat));
    }
    let mut exceptions = policy.rules().iter().flat_map(exception_rows).peekable();
    if exceptions.peek().is_some() {
        page.heading("Exceptions");
        page.table(exceptions);
    }
    page.print()?;
    Ok(ExitCode::SUCCESS)
}

/// The TTL with its jitter, as in `5m to 6m`.
pub(super) fn describe_ttl(policy: &TtlPolicy) -> String {
    match policy.ttl {
        None => "none".into(),
        Some(ttl) if policy.jitter.is_zero() => format_duration(ttl).to_string(),
        Some(ttl) => {
            format!("{} to {}", format_duration(ttl), format_duration(ttl + policy.jitter))
        }
    }
}

fn server_facts(server: &ServerConfig, policy: &Policy) -> Vec<(&'static str, String)> {
    let switch = |on| if on { "on" } else { "off" }.to_owned();
    let endpoint = &server.endpoints[0];
    let mut facts = vec![
        ("listen", endpoint.listen.to_string()),
        ("upstream", describe_upstream(endpoint)),
        ("mode", MODES.name(policy.mode).into()),
        ("workers", server.workers.to_string()),
        ("share", SHARES.name(policy.share).into()),
        ("protected_mode", switch(endpoint.protected_mode)),
        ("proxy_protocol", switch(endpoint.proxy_protocol)),
        ("reuse_port", switch(server.reuse_port)),
        ("audit", server.audit.as_ref().map_or(switch(false), describe_audit)),
        ("http", server.http.as_ref().map_or(switch(false), describe_http)),
        ("limits", describe_limits(&server.limits)),
    ];
    facts.extend(tls_files(&endpoint.tls).map(|(name, path)| {
        let remark = if path.is_file() { "" } else { " (not found on this machine)" };
        (name, format!("{}{}", path.display(), coloured(Action::Warn, remark)))
    }));
    facts
}

fn describe_upstream(server: &EndpointConfig) -> String {
    let show = |server: &Upstream| {
        format!("{}{}", if server.tls { "rediss://" } else { "" }, server.address)
    };
    match &server.topology {
        Topology::Standalone => show(&server.upstream),
        Topology::Sentinel(config) => {
            let sentinels: Vec<_> = config.sentinels.iter().map(show).collect();
            format!("the primary {} of the Sentinels {}", config.primary, sentinels.join(", "))
        }
        Topology::Cluster(config) => format!(
            "the cluster of {}, its nodes on ports {}-{} of {}",
            show(&server.upstream),
            config.ports.start(),
            config.ports.end(),
            config.announce.as_deref().unwrap_or("the host that a client connects to"),
        ),
    }
}

fn describe_audit(audit: &AuditConfig) -> String {
    let level = AUDIT_LEVELS.name(audit.level);
    let keys = if audit.key_shapes { "key shapes" } else { "full keys" };
    let required = if audit.required { ", required" } else { "" };
    if is_stdio(&audit.path) {
        return format!("stdout, level {level}, {keys}{required}");
    }
    let (path, size, keep) = (audit.path.display(), show_size(audit.max_size), audit.keep);
    format!("{path}, level {level}, {keys}{required}, rotated at {size}, {keep} kept")
}

fn describe_http(http: &HttpConfig) -> String {
    let listen = http.listen;
    match http.token {
        Some(_) => format!("{listen}, with a token"),
        None if http.is_loopback() => listen.to_string(),
        None => format!("{listen}, health checks only, since there is no token"),
    }
}

fn describe_limits(limits: &ProxyLimits) -> String {
    let (request, size) = (limits.session.request, |bytes: usize| show_size(bytes as u64));
    format!(
        "clients {}, request {}, argument {}, arguments {}, client_buffer {}, total_buffer {}, \
         connect_timeout {}, drain_timeout {}",
        limits.clients,
        size(request.bytes),
        size(request.arg_bytes),
        request.args,
        size(limits.session.client_buffer),
        size(limits.total_buffer),
        format_duration(limits.connect_timeout),
        format_duration(limits.drain_timeout),
    )
}

fn tls_files(tls: &TlsConfig) -> impl Iterator<Item = (&'static str, &Path)> {
    let (own, upstream) = (tls.identity.as_ref(), tls.upstream_identity.as_ref());
    let files = [
        ("cert", own.map(|identity| &identity.cert)),
        ("key", own.map(|identity| &identity.key)),
        ("client_ca", tls.client_ca.as_ref()),
        ("upstream_ca", tls.upstream_ca.as_ref()),
        ("upstream_cert", upstream.map(|identity| &identity.cert)),
        ("upstream_key", upstream.map(|identity| &identity.key)),
    ];
    files.into_iter().filter_map(|(name, path)| Some((name, path?.as_path())))
}

fn rule_row(rule: &ActiveRule) -> [String; 3] {
    let details = printable(&outline::rule_details(rule).join(", ")).to_string();
    [rule.info.id.to_string(), coloured(rule.action, rule.action), details]
}

fn ttl_row(policy: &TtlPolicy) -> [String; 3] {
    let db = policy.db.map_or(String::new(), |db| format!("in db {db}"));
    [format!("{:?}", BStr::new(&policy.prefix)), describe_ttl(policy), db]
}

fn ttl_caveat(policy: &Policy) -> Option<&'static str> {
    match (policy.ttls.is_empty(), policy.attaches_ttls()) {
        (true, _) => Some("None, so no TTL is ever attached."),
        (false, false) => Some("They attach no TTL, because of the mode or missing-ttl's action."),
        (false, true) => None,
    }
}

fn exception_rows(rule: &ActiveRule) -> impl Iterator<Item = [String; 2]> {
    rule.exceptions
        .iter()
        .map(|entry| [rule.info.id.to_string(), printable(&entry.to_string()).to_string()])
}
