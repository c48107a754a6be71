//! Reads addresses and URLs as people write them. No message repeats one: it may hold a password.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use ipnet::{IpNet, Ipv4Net};
use percent_encoding::percent_decode_str;
use secrecy::SecretString;

use super::{Mistake, table::Parsed, units};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Address {
    /// A host name or an IP address, without brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Upstream {
    pub address: Address,
    pub tls: bool,
}

/// The part of a Redis URL that belongs to a client rather than to the server, percent-decoded.
#[derive(Debug, Default, Clone)]
pub struct UrlLogin {
    pub user: Option<String>,
    pub password: Option<SecretString>,
    pub db: Option<u32>,
}

/// Splits `redis://app:secret@host/3` into `redis://host` and the login.
pub fn split_login(url: &str) -> (String, UrlLogin) {
    let decode = |text: &str| {
        Some(percent_decode_str(text).decode_utf8_lossy().into_owned()).filter(|t| !t.is_empty())
    };
    let mut login = UrlLogin::default();
    let url = url.trim();
    let (scheme, mut rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    if let Some((front, host)) = rest.rsplit_once('@').filter(|_| !rest.starts_with('/')) {
        let (user, password) = front.split_once(':').unwrap_or((front, ""));
        (login.user, login.password, rest) = (decode(user), decode(password).map(Into::into), host);
    }
    let (mut server, query) = rest.split_once('?').unwrap_or((rest, ""));
    if let Some((host, db)) = server.split_once('/').filter(|_| !is_unix(url))
        && (db.is_empty() || db.parse::<u32>().is_ok())
    {
        (server, login.db) = (host, db.parse().ok());
    }
    let mut server = format!("{scheme}{server}");
    for option in query.split('&').filter(|option| !option.is_empty()) {
        match option.split_once('=') {
            Some(("user" | "username", user)) => login.user = decode(user),
            Some(("pass" | "password", secret)) => login.password = decode(secret).map(Into::into),
            Some(("db", db)) if db.parse::<u32>().is_ok() => login.db = db.parse().ok(),
            _ => server = format!("{server}?{option}"),
        }
    }
    (server, login)
}

pub fn parse_listen(text: &str) -> Parsed<Address> {
    match parse(text, None)? {
        Upstream { address, tls: false } => Ok(address),
        _ => Err(Mistake::new("a listening address takes no rediss://")
            .help("write host:port; `cert` and `key` under [tls] turn TLS on for clients")),
    }
}

pub fn parse_http(text: &str) -> Parsed<SocketAddr> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
    let address = match parse_listen(text)? {
        Address::Tcp { host, port } => ip_of(&host).map(|ip| SocketAddr::new(ip, port)),
        Address::Unix(_) => None,
    };
    address.ok_or_else(|| Mistake::new("expected an IP address and a port, such as 127.0.0.1:9380"))
}

/// Clients' addresses are compared as IPv4 where they can be, so `::ffff:10.0.0.7` is read as that.
pub fn parse_network(text: &str) -> Parsed<IpNet> {
    let text = text.trim();
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let network = network.map_err(|_| {
        Mistake::new(r#"expected an IP address or a network, such as "10.0.0.0/8""#)
    })?;
    Ok(match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (IpAddr::V4(ip), Some(bits)) => Ipv4Net::new(ip, bits).map_or(network, Into::into),
        _ => network,
    })
}

pub(super) fn parse_upstream(text: &str) -> Parsed<Upstream> {
    parse_server(text, 6379)
}

pub(super) fn parse_server(text: &str, default_port: u16) -> Parsed<Upstream> {
    match parse(text, Some(default_port))? {
        Upstream { address: Address::Tcp { port: 0, .. }, .. } => {
            Err(Mistake::new("no server listens on port 0"))
        }
        upstream => Ok(upstream),
    }
}

pub(super) fn parse_host(text: &str) -> Parsed<String> {
    let in_brackets = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    // A resolver would read `10.1` or `010.0.0.1` as some other address.
    let is_name = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && !text.trim_end_matches('.').rsplit('.').next().is_none_or(is_numeric);
    match in_brackets.unwrap_or(text).parse::<IpAddr>() {
        Ok(ip) if ip.is_ipv6() || in_brackets.is_none() => Ok(ip.to_string()),
        _ if is_name => Ok(text.to_ascii_lowercase()),
        _ => Err(Mistake::new("expected a host name or an IP address")),
    }
}

fn is_numeric(label: &str) -> bool {
    label.bytes().all(|byte| byte.is_ascii_digit()) || label.starts_with("0x")
}

impl Address {
    pub(super) fn relative_to(self, folder: &Path) -> Self {
        match self {
            Self::Unix(path) => Self::Unix(folder.join(path)),
            tcp @ Self::Tcp { .. } => tcp,
        }
    }

    /// Whether listening here takes whichever port is free.
    pub(super) fn is_any_port(&self) -> bool {
        matches!(self, Self::Tcp { port: 0, .. })
    }

    /// Whether a listener here would take the connections that are meant for `other`.
    pub(super) fn intercepts(&self, other: &Self) -> bool {
        let (Self::Tcp { host, port }, Self::Tcp { host: target, port: target_port }) =
            (self, other)
        else {
            return self == other;
        };
        let reaches = |(own, target): (IpAddr, IpAddr)| {
            own == target || (own.is_unspecified() && target.is_loopback())
        };
        port == target_port
            && (host == target || ip_of(host).zip(ip_of(target)).is_some_and(reaches))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp { host: address.ip().to_string(), port: address.port() }
    }
}

fn parse(text: &str, default_port: Option<u16>) -> Parsed<Upstream> {
    let (url, login) = split_login(text);
    if login.password.is_some() || login.user.is_some() {
        return Err(Mistake::new("this address must not hold a user or a password").help(
            "clients bring their own and Redis checks them; move the login to the app's URL",
        ));
    }
    if login.db.is_some_and(|db| db != 0) {
        return Err(Mistake::new("this address must not name a database")
            .help("each client selects its own; move the number to the app's URL"));
    }
    if url.contains('?') {
        return Err(Mistake::new("this address takes no options after `?`"));
    }
    let (scheme, rest) = url.split_once("://").unwrap_or(("redis", &url));
    if is_unix(&url) {
        let path = units::line(rest.strip_prefix("unix:").unwrap_or(rest))?;
        return Ok(Upstream { address: Address::Unix(path.into()), tls: false });
    }
    let tls = match scheme.to_ascii_lowercase().as_str() {
        "redis" | "valkey" | "tcp" => false,
        "rediss" | "valkeys" => true,
        _ => return Err(Mistake::new("expected host:port, redis://, rediss:// or unix://")),
    };
    Ok(Upstream { address: host_and_port(rest, default_port)?, tls })
}

fn host_and_port(text: &str, default_port: Option<u16>) -> Parsed<Address> {
    let port = |text| {
        str::parse(text).map_err(|_| Mistake::new("expected a port from 0 to 65535 after the host"))
    };
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some(("", _)) => {
            return Err(Mistake::new("the host is missing")
                .help("127.0.0.1 is this machine alone, and 0.0.0.0 is every interface"));
        }
        Some((host, _)) if host.contains(':') && !host.starts_with('[') => {
            return Err(Mistake::new("expected host:port")
                .help("an IPv6 address goes in brackets, as in [::1]:6379"));
        }
        Some((host, number)) => (host, port(number)?),
        None if text.bytes().all(|byte| byte.is_ascii_digit()) => ("127.0.0.1", port(text)?),
        None => (text, default_port.ok_or_else(|| Mistake::new("expected host:port"))?),
    };
    Ok(Address::Tcp { host: parse_host(host)?, port })
}

fn is_unix(url: &str) -> bool {
    let url = url.to_ascii_lowercase();
    ["unix:", "redis+unix://", "/", "./"].iter().any(|start| url.starts_with(start))
}

fn ip_of(host: &str) -> Option<IpAddr> {
    if host == "localhost" { Some(Ipv4Addr::LOCALHOST.into()) } else { host.parse().ok() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_network_in_ipv6_notation_is_read_as_ipv4() {
        for (text, network) in [
            ("::ffff:10.0.0.7", "10.0.0.7/32"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
            ("10.0.0.0/8", "10.0.0.0/8"),
            ("::1", "::1/128"),
        ] {
            assert_eq!(parse_network(text).unwrap().to_string(), network);
        }
    }
}
