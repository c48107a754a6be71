//! Reads the endpoints: the one that the top level describes, and each `[[endpoint]]`.

use std::{ops::RangeInclusive, path::Path, sync::Arc};

use secrecy::{ExposeSecret, SecretString};

use super::{
    Address, ClusterConfig, EndpointConfig, Mistake, Overrides, SentinelConfig, TlsConfig,
    TlsIdentity, Topology, Upstream,
    address::{parse_host, parse_listen, parse_server, parse_upstream},
    table::{Parsed, TomlTable},
    units,
};
use crate::guard::Credentials;

/// Any of these at the top level describes an endpoint there.
const ADDRESS_FIELDS: [&str; 4] = ["listen", "upstream", "sentinel", "cluster"];
/// These apply to their own endpoint alone.
const OPTION_FIELDS: [&str; 3] = ["tls", "protected_mode", "proxy_protocol"];

pub struct Endpoints {
    /// At least one: all, or the one that `--endpoint` names.
    pub served: Vec<EndpointConfig>,
    /// The name of every `[[endpoint]]` in the file.
    pub names: Vec<String>,
}

/// Flags and variables that give an address apply to the first endpoint that is served.
pub fn read(top: &mut TomlTable, overrides: &Overrides, folder: &Path) -> Parsed<Endpoints> {
    let is_first_of_several = top.count("endpoint") > 1 && overrides.endpoint.is_none();
    let (mut served, mut names) = (Vec::new(), Vec::<String>::new());
    let mut add = |table: &mut TomlTable, name: Option<&str>| {
        let is_served = overrides.endpoint.as_deref().is_none_or(|only| Some(only) == name);
        let is_first = is_served && served.is_empty();
        let mut endpoint = endpoint(table, name, overrides, is_first, folder)?;
        if is_first {
            apply_addresses(overrides, &mut endpoint, is_first_of_several && name.is_some())?;
        }
        endpoint.tls =
            table.section("tls", |table| tls(table, &endpoint, folder))?.unwrap_or_default();
        if is_served {
            served.push(endpoint);
            check_addresses(&served, overrides.sandbox).map_err(|mistake| match name {
                Some(_) => table.locate("listen", mistake),
                None => mistake,
            })?;
        }
        Ok(())
    };
    if !top.has("endpoint") || ADDRESS_FIELDS.iter().any(|field| top.has(field)) {
        add(top, None)?;
    } else if let Some(field) = OPTION_FIELDS.iter().find(|field| top.has(field)) {
        let unused = Mistake::new(format!("`{field}` at the top level applies to no endpoint"));
        return Err(top.locate(field, unused.help("move it into each [[endpoint]] that needs it")));
    }
    top.each("endpoint", |table| {
        let name = table.require("name", units::name)?;
        if names.contains(&name) {
            let twice = Mistake::new("an earlier [[endpoint]] has the same name");
            return Err(table.locate("name", twice));
        }
        add(table, Some(&name))?;
        names.push(name);
        Ok(())
    })?;
    match &overrides.endpoint {
        Some(only) if served.is_empty() => {
            Err(units::undefined("endpoint", only, &names).about("--endpoint"))
        }
        _ => Ok(Endpoints { served, names }),
    }
}

fn endpoint(
    table: &mut TomlTable,
    name: Option<&str>,
    overrides: &Overrides,
    is_first: bool,
    folder: &Path,
) -> Parsed<EndpointConfig> {
    let mut endpoint = EndpointConfig { name: name.map(Arc::from), ..EndpointConfig::default() };
    let listen = |text: &str| Ok(parse_listen(text)?.relative_to(folder));
    table.set("listen", &mut endpoint.listen, listen)?;
    table.set("upstream", &mut endpoint.upstream, |text| {
        Ok(relative_to(parse_upstream(text)?, folder))
    })?;
    table.set("protected_mode", &mut endpoint.protected_mode, units::boolean)?;
    table.set("proxy_protocol", &mut endpoint.proxy_protocol, units::boolean)?;
    // A password is never sent to the servers of another endpoint.
    let variable = |setting: &str| {
        let plain = format!("RESPGUARD_{setting}");
        let own =
            name.map(|name| format!("{plain}_{}", name.to_uppercase().replace(['-', '.'], "_")));
        let variable = |wanted| overrides.passwords.iter().find(|(name, _)| *name == wanted);
        let found = own.into_iter().chain(is_first.then_some(plain)).find_map(variable);
        found.map(|(_, password)| password.clone())
    };
    endpoint.topology = topology(table, variable, folder)?;
    let (user, password) = (variable("USER"), variable("PASSWORD"));
    endpoint.login = (user.is_some() || password.is_some()).then(|| {
        let user = user.as_ref().map(ExposeSecret::expose_secret);
        Arc::new(credentials(user, &password.unwrap_or_default()))
    });
    if name.is_some() && !table.has("listen") {
        return Err(table.missing("listen"));
    }
    if name.is_some() && !table.has("upstream") && !table.has("sentinel") {
        return Err(table.missing("upstream"));
    }
    endpoint.protected_mode = overrides.protected_mode.unwrap_or(endpoint.protected_mode);
    Ok(endpoint)
}

/// Applies `--listen` and `--upstream`. It fails if it is unclear which endpoint they are for.
fn apply_addresses(
    overrides: &Overrides,
    endpoint: &mut EndpointConfig,
    is_ambiguous: bool,
) -> Parsed<()> {
    const UPSTREAM: &str = "--upstream or RESPGUARD_UPSTREAM";
    let ambiguous = |setting, first: &Address| {
        Mistake::new(format!(
            "it differs from the first [[endpoint]]'s {first}, and there are several"
        ))
        .help("remove it, give it the first endpoint's value, or choose one with --endpoint")
        .about(setting)
    };
    if let Some(listen) = &overrides.listen {
        if is_ambiguous && *listen != endpoint.listen && !listen.is_any_port() {
            return Err(ambiguous("--listen or RESPGUARD_LISTEN", &endpoint.listen));
        }
        endpoint.listen = listen.clone();
    }
    if let Some(url) = &overrides.upstream {
        let upstream =
            parse_upstream(url.expose_secret()).map_err(|fault| fault.about(UPSTREAM))?;
        if is_ambiguous && upstream != endpoint.upstream {
            return Err(ambiguous(UPSTREAM, &endpoint.upstream.address));
        }
        endpoint.upstream = upstream;
    }
    Ok(())
}

/// Checks the last endpoint's addresses against its own and against those of the others.
fn check_addresses(endpoints: &[EndpointConfig], is_sandbox: bool) -> Parsed<()> {
    let Some((last, earlier)) = endpoints.split_last() else { return Ok(()) };
    for (one, other) in endpoints.iter().flat_map(|other| [(last, other), (other, last)]) {
        let (listen, upstream) = (&one.listen, &other.upstream.address);
        let uses_upstream = !is_sandbox && !matches!(other.topology, Topology::Sentinel(_));
        if uses_upstream && listen.intercepts(upstream) {
            let problem = format!("listening on {listen} would make {upstream} the proxy itself");
            return Err(Mistake::new(problem)
                .help("`listen` is where apps connect, and `upstream` is where Redis is"));
        }
    }
    for other in earlier {
        if !last.listen.is_any_port()
            && (last.listen.intercepts(&other.listen) || other.listen.intercepts(&last.listen))
        {
            return Err(Mistake::new(format!("another endpoint listens on {}", other.listen)));
        }
        if let (Topology::Cluster(one), Topology::Cluster(other)) =
            (&last.topology, &other.topology)
            && one.ports.start() <= other.ports.end()
            && other.ports.start() <= one.ports.end()
        {
            return Err(Mistake::new("two endpoints would give their nodes the same ports")
                .help("give each [endpoint.cluster] its own range of `ports`"));
        }
    }
    Ok(())
}

fn tls(table: &mut TomlTable, endpoint: &EndpointConfig, folder: &Path) -> Parsed<TlsConfig> {
    let path = |text: &str| units::file(text, folder);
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
    table.reject_unknown_fields()?;
    if tls.client_ca.is_some() && tls.identity.is_none() {
        return Err(table.locate("client_ca", Mistake::new("`client_ca` needs `cert` and `key`")));
    }
    let for_upstream = (tls.upstream_ca.as_ref().map(|_| "upstream_ca"))
        .or(tls.upstream_identity.as_ref().map(|_| "upstream_cert"));
    match for_upstream {
        Some(field) if !endpoint.dials_tls() => {
            let unused = Mistake::new(format!("`{field}` is set, but the upstream is not TLS"));
            Err(table.locate(field, unused.help("start `upstream` with rediss://")))
        }
        _ => Ok(tls),
    }
}

fn topology(
    parent: &mut TomlTable,
    variable: impl Fn(&str) -> Option<SecretString>,
    folder: &Path,
) -> Parsed<Topology> {
    let sentinel = parent.section("sentinel", |table| {
        let primary = table.require("primary", units::line)?;
        let sentinels =
            table.list("sentinels", |text| Ok(relative_to(parse_server(text, 26379)?, folder)))?;
        if sentinels.is_empty() {
            return Err(table.missing("sentinels"));
        }
        let login = login(table, variable("SENTINEL_PASSWORD"))?;
        let announce = table.get("announce", announced_address)?;
        Ok(SentinelConfig { primary, sentinels, announce, login })
    })?;
    let cluster = parent.section("cluster", |table| {
        Ok(ClusterConfig {
            announce: table.get("announce", parse_host)?,
            ports: table.get("ports", port_range)?.unwrap_or(7100..=7999),
            login: login(table, variable("CLUSTER_PASSWORD"))?,
        })
    })?;
    match (sentinel, cluster) {
        (None, None) => Ok(Topology::Standalone),
        (Some(sentinel), None) => Ok(Topology::Sentinel(sentinel)),
        (None, Some(cluster)) => Ok(Topology::Cluster(cluster)),
        (Some(_), Some(_)) => {
            Err(parent
                .locate("cluster", Mistake::new("[sentinel] and [cluster] exclude each other")))
        }
    }
}

pub(super) fn login(
    table: &mut TomlTable,
    variable: Option<SecretString>,
) -> Parsed<Option<Arc<Credentials>>> {
    let user = table.get("user", units::line)?;
    let Some(password) = variable.or(table.get("password", units::secret)?) else {
        return if user.is_some() { Err(table.missing("password")) } else { Ok(None) };
    };
    Ok(Some(Arc::new(credentials(user.as_deref(), &password))))
}

/// Without a user, the login is that of `default`.
pub fn credentials(user: Option<&str>, password: &SecretString) -> Credentials {
    Credentials {
        user: user.unwrap_or("default").as_bytes().into(),
        password: password.expose_secret().as_bytes().to_vec().into(),
        names_user: true,
    }
}

fn announced_address(text: &str) -> Parsed<Address> {
    match parse_listen(text)? {
        address @ Address::Tcp { port: 1.., .. } => Ok(address),
        _ => Err(Mistake::new(r#"expected a host and a port, such as "guard.internal:6380""#)),
    }
}

fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let port = |text| units::number(text, 1..=u16::MAX).ok();
    let range = text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| Mistake::new(r#"expected a range of ports, such as "7100-7999""#))
}

fn relative_to(server: Upstream, folder: &Path) -> Upstream {
    Upstream { address: server.address.relative_to(folder), ..server }
}
