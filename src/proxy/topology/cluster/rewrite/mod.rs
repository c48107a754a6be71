//! Finds and replaces the addresses in a cluster's replies, in RESP2 and RESP3.

use std::net::IpAddr;

use bytes::BytesMut;

use super::Node;
use crate::resp::{Reply, encode_bulk, encode_error, encode_header};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Slots,
    Shards,
    Nodes,
    Replicas,
    /// MOVED, ASK or REDIRECT.
    Redirection,
}

/// The two ends of the connection that carries a reply.
pub struct View<'a> {
    /// Stands in for an empty host, which means "where you reached me".
    pub server_host: &'a str,
    pub server_tls: bool,
    pub proxy_host: &'a str,
    pub proxy_tls: bool,
}

/// The nodes that a reply names, in its order.
pub struct Listing {
    pub nodes: Vec<ListedNode>,
    pub scope: Scope,
}

pub struct ListedNode {
    pub node: Node,
    /// The same node by its host name, where the reply leaves open which to use.
    pub by_name: Option<Node>,
    /// The same node by its IP address, where the reply says which endpoint the node prefers.
    pub by_ip: Option<Node>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The whole of a cluster that has slots.
    Cluster,
    Part,
    /// An error's text, which a script may have made up.
    Redirection,
}

impl View<'_> {
    /// `None` if the reply is not of this format.
    pub fn read(&self, format: Format, reply: &[u8]) -> Option<Listing> {
        let Pass { nodes, has_slots, .. } = self.pass(format, reply, &[])?;
        let scope = match format {
            Format::Redirection => Scope::Redirection,
            Format::Slots | Format::Shards | Format::Nodes if has_slots => Scope::Cluster,
            _ => Scope::Part,
        };
        Some(Listing { nodes, scope })
    }

    /// `ports` has one for each node that [`read`](Self::read) found.
    pub fn rewrite(&self, format: Format, reply: &[u8], ports: &[u16]) -> Option<Vec<u8>> {
        Some(self.pass(format, reply, ports)?.out.into())
    }

    fn pass<'a>(&'a self, format: Format, reply: &[u8], ports: &'a [u16]) -> Option<Pass<'a>> {
        let (out, nodes) = (BytesMut::new(), Vec::new());
        let mut pass = Pass { view: self, ports, out, nodes, has_slots: false };
        let reply = Reply::new(reply);
        match format {
            Format::Slots => pass.each(reply, Pass::slot_range),
            Format::Shards => pass.each(reply, Pass::shard),
            Format::Nodes => pass.node_lines(reply),
            Format::Replicas => pass.each(reply, Pass::node_lines),
            Format::Redirection => pass.redirection(reply),
        }?;
        Some(pass)
    }
}

/// One walk through a reply, which both collects and replaces, so the two cannot disagree.
struct Pass<'a> {
    view: &'a View<'a>,
    ports: &'a [u16],
    out: BytesMut,
    nodes: Vec<ListedNode>,
    has_slots: bool,
}

/// What a node that prefers its host name, and has none, is called.
const NO_HOSTNAME: &str = "?";

impl Pass<'_> {
    /// `[first, last, node...]`
    fn slot_range(&mut self, range: Reply) -> Option<()> {
        self.has_slots = true;
        self.each(range, |pass, item| match item.integer() {
            Some(_) => pass.copy(item),
            None => pass.slot_node(item),
        })
    }

    /// `[endpoint, port, id, {other names}]`
    fn slot_node(&mut self, node: Reply) -> Option<()> {
        let items = self.open(node)?;
        let [endpoint, port, rest @ ..] = &items[..] else { return None };
        let names: Vec<_> = rest.get(1).into_iter().flat_map(Reply::elements).collect();
        let port = self.add_endpoint(*endpoint, &names, port.integer()?)?;
        encode_bulk(&mut self.out, self.view.proxy_host.as_bytes());
        encode_header(&mut self.out, b':', port.into());
        rest.iter().try_for_each(|&item| match item.bulk() {
            Some(_) => self.copy(item),
            None => self.open(item)?.chunks(2).try_for_each(|pair| self.field(pair)),
        })
    }

    /// `{slots: [...], nodes: [...]}`
    fn shard(&mut self, shard: Reply) -> Option<()> {
        self.open(shard)?.chunks(2).try_for_each(|pair| {
            let &[name, value] = pair else { return None };
            self.copy(name)?;
            self.has_slots |= text(name)? == "slots" && value.array_length()? > 0;
            if text(name)? == "nodes" {
                self.each(value, Self::shard_node)
            } else {
                self.copy(value)
            }
        })
    }

    /// The ports are those of the proxy, whose use of TLS need not be the node's.
    fn shard_node(&mut self, node: Reply) -> Option<()> {
        let fields: Vec<_> = node.elements().collect();
        let port =
            |name| value(&fields, name).and_then(|port| port.integer()).filter(|&port| port > 0);
        let (plain, tls) = (port("port"), port("tls-port"));
        let port = if self.view.server_tls { tls.or(plain) } else { plain.or(tls) };
        let port = self.add_endpoint(value(&fields, "endpoint")?, &fields, port.unwrap_or(0))?;

        let is_port = |pair: &&[Reply]| matches!(text(pair[0]), Some("port" | "tls-port"));
        let others: Vec<_> = fields.chunks(2).filter(|pair| !is_port(pair)).collect();
        let place = fields.chunks(2).position(|pair| is_port(&pair)).unwrap_or(0);
        let ports: &[&str] = if self.view.proxy_tls { &["port", "tls-port"] } else { &["port"] };
        match node.bytes()[0] {
            b'%' => encode_header(&mut self.out, b'%', others.len() + ports.len()),
            _ => encode_header(&mut self.out, b'*', (others.len() + ports.len()) * 2),
        }
        others[..place].iter().try_for_each(|pair| self.field(pair))?;
        for name in ports {
            encode_bulk(&mut self.out, name.as_bytes());
            encode_header(&mut self.out, b':', port.into());
        }
        others[place..].iter().try_for_each(|pair| self.field(pair))
    }

    fn field(&mut self, pair: &[Reply]) -> Option<()> {
        let &[name, value] = pair else { return None };
        self.copy(name)?;
        match (text(name)?, text(value)) {
            ("ip" | "hostname", Some("")) => return self.copy(value),
            ("ip" | "hostname" | "endpoint", _) => {}
            _ => return self.copy(value),
        }
        encode_bulk(&mut self.out, self.view.proxy_host.as_bytes());
        Some(())
    }

    /// A string with a line for each node.
    fn node_lines(&mut self, reply: Reply) -> Option<()> {
        let (kind, whole) = (reply.bytes()[0], text(reply)?);
        let (label, lines) = whole.split_at_checked(if kind == b'=' { "txt:".len() } else { 0 })?;
        let lines = lines.split_inclusive('\n').map(|line| self.node_line(line));
        let rewritten = format!("{label}{}", lines.collect::<Option<String>>()?);
        encode_header(&mut self.out, kind, rewritten.len());
        self.out.extend_from_slice(rewritten.as_bytes());
        self.out.extend_from_slice(b"\r\n");
        Some(())
    }

    /// `id ip:port@bus[,hostname[,name=value...]] flags primary ping pong epoch link slot...`
    ///
    /// The `name=value` pairs are dropped, since they hold further addresses and ports.
    fn node_line(&mut self, line: &str) -> Option<String> {
        let (id, line) = line.split_once(' ')?;
        let (location, rest) = line.split_once(' ')?;
        let mut parts = location.split(',');
        let (address, hostname) = (parts.next()?, parts.next().unwrap_or(""));
        let (address, bus) = address.split_at(address.find('@').unwrap_or(address.len()));
        let (ip, port) = split_address(address)?;
        self.has_slots |= rest.split(' ').count() > 6;
        Some(match (self.add_node(ip, hostname, port)?, self.view.proxy_host) {
            _ if port == 0 => format!("{id} :0{bus} {rest}"),
            (port, host) if hostname.is_empty() => format!("{id} {host}:{port}{bus} {rest}"),
            (port, host) => format!("{id} {host}:{port}{bus},{host} {rest}"),
        })
    }

    /// `-MOVED slot host:port`
    fn redirection(&mut self, error: Reply) -> Option<()> {
        let line = str::from_utf8(error.bytes()).ok()?.strip_prefix('-')?.trim_end();
        let (lead, address) = line.rsplit_once(' ')?;
        let (host, port) = split_address(address).filter(|(host, _)| *host != NO_HOSTNAME)?;
        let port = self.add_node(host, "", port)?;
        encode_error(&mut self.out, format!("{lead} {}:{port}", self.view.proxy_host).as_bytes());
        Some(())
    }

    /// Like [`add_node`](Self::add_node), for a node that names its preferred endpoint.
    fn add_endpoint(&mut self, endpoint: Reply, fields: &[Reply], port: i64) -> Option<u16> {
        let (host, index) = (dialled(endpoint, fields)?, self.nodes.len());
        let proxy_port = self.add_node(host, "", port)?;
        if let Some(ListedNode { node, by_ip, .. }) = self.nodes.get_mut(index) {
            let ip = value(fields, "ip").and_then(text).filter(|ip| ip.parse::<IpAddr>().is_ok());
            *by_ip = Some(Node { host: ip.unwrap_or(&node.host).into(), port: node.port });
        }
        Some(proxy_port)
    }

    /// Records a node, and returns the proxy's port for it. Port 0 marks a node without an address.
    fn add_node(&mut self, host: &str, hostname: &str, port: i64) -> Option<u16> {
        let port = u16::try_from(port).ok()?;
        let is_host =
            |host: &str| host.len() < 256 && host.bytes().all(|byte| byte.is_ascii_graphic());
        if port == 0 {
            return Some(0);
        } else if !is_host(host) || !is_host(hostname) {
            return None;
        }
        let node = |host: &str| Node { host: host.to_owned(), port };
        self.nodes.push(ListedNode {
            node: node(if host.is_empty() { self.view.server_host } else { host }),
            by_ip: None,
            by_name: (!hostname.is_empty()).then(|| node(hostname)),
        });
        Some(self.ports.get(self.nodes.len() - 1).copied().unwrap_or(0))
    }

    fn each(&mut self, list: Reply, visit: impl Fn(&mut Self, Reply) -> Option<()>) -> Option<()> {
        self.open(list)?.into_iter().try_for_each(|item| visit(self, item))
    }

    /// Copies the header of an array or map, and returns its elements.
    fn open<'r>(&mut self, list: Reply<'r>) -> Option<Vec<Reply<'r>>> {
        let header = list.bytes().split_inclusive(|&byte| byte == b'\n').next()?;
        self.out.extend_from_slice(header);
        matches!(header[0], b'*' | b'%' | b'~').then(|| list.elements().collect())
    }

    fn copy(&mut self, item: Reply) -> Option<()> {
        self.out.extend_from_slice(item.bytes());
        Some(())
    }
}

/// The host by which to reach a node, given its preferred endpoint and its other fields.
fn dialled<'a>(endpoint: Reply<'a>, fields: &[Reply<'a>]) -> Option<&'a str> {
    match text(endpoint) {
        None if endpoint.is_nil() => Some(""),
        Some(NO_HOSTNAME) => text(value(fields, "ip")?),
        host => host,
    }
}

fn value<'a>(fields: &[Reply<'a>], name: &str) -> Option<Reply<'a>> {
    fields.chunks_exact(2).find(|pair| text(pair[0]) == Some(name)).map(|pair| pair[1])
}

/// The payload of a bulk or verbatim string.
fn text<'a>(reply: Reply<'a>) -> Option<&'a str> {
    let frame = str::from_utf8(reply.bytes()).ok()?.strip_prefix(['$', '='])?;
    frame.split_once("\r\n")?.1.strip_suffix("\r\n")
}

/// Redis puts no brackets round an IPv6 address, and clients expect none.
fn split_address(address: &str) -> Option<(&str, i64)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']), port.parse().ok()?))
}

#[cfg(test)]
mod tests;
