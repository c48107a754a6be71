//! `respguard check`: validates the configuration and prints the resulting settings.

use std::{collections::BTreeSet, path::Path, process::ExitCode, time::Instant};

use bstr::BStr;
use humantime::format_duration;

use super::{
    flags::ServeFlags,
    page::{TextPage, coloured, dimmed},
};
use crate::{
    config::{
        AuditConfig, Config, EndpointConfig, HttpConfig, ProxyLimits, ServerConfig, TlsConfig,
        Topology, UndoConfig, Upstream, outline,
        units::{MODES, SHARES, show_size},
    },
    guard::{Action, ActiveRule, Policy, Service, TtlPolicy},
    observe::printable,
    report::style::time_span,
};

const ENDED: &str = " (it has ended)";

pub fn run(flags: &ServeFlags) -> anyhow::Result<ExitCode> {
    let source = flags.source();
    let config = source.load()?;
    let Config { server, policy, .. } = &config;
    let mut page = TextPage::default();
    match &source.file {
        Some(file) => page.verbatim(0, format_args!("{} is valid.", file.display())),
        None => page.verbatim(0, "There is no configuration file, so the defaults apply."),
    }
    let endpoints = || server.endpoints.iter().zip(config.policies());
    page.heading("Server");
    let unnamed = endpoints().filter(|(endpoint, _)| endpoint.name.is_none());
    let top_level = unnamed.flat_map(|(endpoint, policy)| endpoint_facts(endpoint, policy));
    page.facts(top_level.chain(server_facts(server, policy)).collect::<Vec<_>>());
    for (endpoint, policy) in endpoints() {
        if let Some(name) = &endpoint.name {
            page.heading(format_args!("Endpoint {name}"));
            page.facts(endpoint_facts(endpoint, policy));
        }
    }
    if !policy.services().is_empty() {
        page.heading("Services");
        page.table(policy.services().iter().map(service_row));
    }
    page.heading("Rules");
    let now = policy.clock.unix_millis(Instant::now());
    page.table(policy.rules().iter().map(|rule| rule_row(policy, rule, now)));
    for (endpoint, policy) in endpoints() {
        let of = endpoint.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        page.heading(format_args!("TTL policies{of}"));
        page.table(policy.ttls.all().iter().map(ttl_row));
        if let Some(caveat) = ttl_caveat(policy) {
            page.paragraph(2, dimmed(caveat));
        }
    }
    let mut exceptions =
        policy.rules().iter().flat_map(|rule| exception_rows(rule, now)).peekable();
    if exceptions.peek().is_some() {
        page.heading("Exceptions");
        page.table(exceptions);
    }
    for name in undefined_services(policy) {
        page.gap();
        let text =
            format!("No [[service]] is called {name}, so only `--service {name}` matches it.");
        page.paragraph(0, coloured(Action::Warn, text));
    }
    page.print()?;
    Ok(ExitCode::SUCCESS)
}

/// The TTL with its jitter, as in `5m to 6m`.
pub(super) fn describe_ttl(policy: &TtlPolicy) -> String {
    match policy.ttl {
        None => "none".into(),
        Some(ttl) if policy.jitter.is_zero() => time_span(ttl),
        Some(ttl) => {
            format!("{} to {}", time_span(ttl), time_span(ttl + policy.jitter))
        }
    }
}

/// The names that rules and exceptions use, and that no service has. They may be misspelt.
fn undefined_services(policy: &Policy) -> BTreeSet<&String> {
    let matchers = policy.rules().iter().flat_map(|rule| {
        let exceptions = rule.exceptions.iter().map(|exception| &exception.matcher);
        exceptions.chain(rule.team.as_ref().map(|team| &team.matcher))
    });
    let is_defined = |name: &str| policy.services().iter().any(|service| *service.name == *name);
    matchers.flat_map(|matcher| &matcher.services).filter(|name| !is_defined(name)).collect()
}

fn on_or_off(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

fn server_facts(server: &ServerConfig, policy: &Policy) -> [(&'static str, String); 9] {
    [
        ("mode", MODES.name(policy.mode).into()),
        ("workers", server.workers.to_string()),
        ("share", SHARES.name(policy.share).into()),
        ("reuse_port", on_or_off(server.reuse_port)),
        ("audit", server.audit.as_ref().map_or(on_or_off(false), describe_audit)),
        ("undo", server.undo.as_ref().map_or(on_or_off(false), describe_undo)),
        ("http", server.http.as_ref().map_or(on_or_off(false), describe_http)),
        (
            "fleet",
            server
                .fleet
                .as_ref()
                .map_or(on_or_off(false), |it| format!("{} in {}", it.name, it.url())),
        ),
        ("limits", describe_limits(&server.limits)),
    ]
}

fn endpoint_facts(endpoint: &EndpointConfig, policy: &Policy) -> Vec<(&'static str, String)> {
    let mut facts = vec![
        ("listen", endpoint.listen.to_string()),
        ("upstream", describe_upstream(endpoint)),
        ("protected_mode", on_or_off(endpoint.protected_mode)),
        ("proxy_protocol", on_or_off(endpoint.proxy_protocol)),
    ];
    facts.extend(tls_files(&endpoint.tls).map(|(name, path)| {
        let remark = if path.is_file() { "" } else { " (not found on this machine)" };
        (name, format!("{}{}", path.display(), coloured(Action::Warn, remark)))
    }));
    facts.push(("policy hash", policy.hash.clone()));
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

fn describe_audit(config: &AuditConfig) -> String {
    let oldest = crate::audit::oldest_record(config).map(humantime::format_rfc3339_seconds);
    let reach = oldest.map(|time| format!("; it reaches back to {time}"));
    config.describe() + &reach.unwrap_or_default()
}

fn describe_undo(undo: &UndoConfig) -> String {
    let list = |label: &str, patterns: &[crate::guard::Glob]| {
        let patterns: Vec<_> = patterns.iter().map(ToString::to_string).collect();
        (!patterns.is_empty()).then(|| format!("{label} {}, ", printable(&patterns.join(" or "))))
    };
    format!(
        "{}, {}{}keep {}, max_size {}, max_key {}",
        undo.path.display(),
        list("keys", &undo.keys).unwrap_or_default(),
        list("changes", &undo.changes).unwrap_or_default(),
        time_span(undo.keep),
        show_size(undo.max_size),
        show_size(undo.max_key),
    )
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
        "clients {}{}, request {}, argument {}, arguments {}, client_buffer {}, total_buffer {}, \
         connect_timeout {}, drain_timeout {}",
        limits.clients,
        limits
            .upstream_connections
            .map(|most| format!(", upstream_connections {most}"))
            .unwrap_or_default(),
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

fn rule_row(policy: &Policy, rule: &ActiveRule, unix_millis: i64) -> [String; 3] {
    let remark = match rule.action {
        _ if rule.team.as_ref().is_some_and(|team| team.has_ended(|| unix_millis)) => ENDED,
        Action::Drill if !policy.is_ever_enforced(rule) => " (it does nothing in observe mode)",
        _ => "",
    };
    let details = outline::rule_details(rule).join(", ");
    let details = format!("{}{}", printable(&details), coloured(Action::Warn, remark));
    [rule.info.id.to_string(), coloured(rule.action, rule.action), details]
}

fn service_row(service: &Service) -> [String; 2] {
    let details = outline::service_details(service).join(", ");
    let details = if service.matcher.conditions().is_empty() { "every client" } else { &details };
    let owner = service.owner.as_ref().map(|owner| format!(", owner {owner}")).unwrap_or_default();
    [service.name.to_string(), printable(&format!("{details}{owner}")).to_string()]
}

fn ttl_row(policy: &TtlPolicy) -> [String; 3] {
    let db = policy.db.map(|db| format!("in db {db}"));
    let grace =
        (!policy.grace.is_zero()).then(|| format!("grace {}", format_duration(policy.grace)));
    let details: Vec<_> = db.into_iter().chain(grace).collect();
    [format!("{:?}", BStr::new(&policy.prefix)), describe_ttl(policy), details.join(", ")]
}

fn ttl_caveat(policy: &Policy) -> Option<&'static str> {
    match (policy.ttls.is_empty(), policy.attaches_ttls()) {
        (true, _) => Some("None, so no TTL is ever attached."),
        (false, false) => Some("They attach no TTL, because of the mode or missing-ttl's action."),
        (false, true) => None,
    }
}

fn exception_rows(rule: &ActiveRule, unix_millis: i64) -> impl Iterator<Item = [String; 2]> {
    rule.exceptions.iter().map(move |exception| {
        let remark = if exception.has_ended(|| unix_millis) { ENDED } else { "" };
        let text =
            format!("{}{}", printable(&exception.to_string()), coloured(Action::Warn, remark));
        [rule.info.id.to_string(), text]
    })
}
