//! Which port a node gets. Proxies of every version must agree, so this arithmetic is fixed.

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive};

use super::Node;

/// Gives each node its preferred port. Where several prefer one port the first gets it, and the
/// others get the next free ports afterwards. A node for which none is left is missing from the result.
pub fn assign<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    range: &RangeInclusive<u16>,
    taken: &mut BTreeMap<u16, &'a Node>,
    mut is_usable: impl FnMut(u16) -> bool,
) {
    let mut take = |port, node| {
        let is_free = !taken.contains_key(&port) && is_usable(port);
        if is_free {
            taken.insert(port, node);
        }
        is_free
    };
    let displaced: Vec<_> =
        nodes.into_iter().filter(|node| !take(preferred_port(node, range), node)).collect();
    for node in displaced {
        let preferred = preferred_port(node, range);
        (preferred..=*range.end()).chain(*range.start()..preferred).any(|port| take(port, node));
    }
}

/// Linear rather than a hash, so that the usual layouts never collide: neighbouring addresses, ports
/// in a row, names that differ in one digit.
fn preferred_port(node: &Node, range: &RangeInclusive<u16>) -> u16 {
    let size = range.len() as u64;
    // A prime that shares no factor with the size. No size has all four.
    let stride =
        [17, 19, 23, 29].into_iter().find(|&prime| !size.is_multiple_of(prime)).unwrap_or(1);
    let number = |digits: &[u8], base: u64| {
        digits.iter().fold(0, |number, &digit| (number * base + u64::from(digit)) % size)
    };
    let host = match node.host.parse() {
        Ok(IpAddr::V4(ip)) => number(&ip.octets(), 256),
        Ok(IpAddr::V6(ip)) => number(&ip.octets(), 256),
        Err(_) => number(node.host.as_bytes(), stride),
    };
    range.start() + ((host * stride + u64::from(node.port)) % size) as u16
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const RANGE: RangeInclusive<u16> = 7100..=7999;

    fn node(host: impl Into<String>, port: u16) -> Node {
        Node { host: host.into(), port }
    }

    #[test]
    fn preferred_ports_never_change() {
        let ports = [node("10.0.0.1", 6379), node("::1", 7000), node("a", 6379)];
        assert_eq!(ports.map(|node| preferred_port(&node, &RANGE)), [7816, 7817, 7928]);
    }

    #[test]
    fn the_usual_layouts_have_no_collision() {
        let layouts: [Vec<Node>; 4] = [
            (0..900).map(|n| node(format!("10.0.{}.{}", n / 256, n % 256), 6379)).collect(),
            (0..900).map(|n| node("10.0.0.1", 7000 + n)).collect(),
            (0..52 * 17).map(|n| node(format!("10.0.0.{}", n / 17), 7000 + n % 17)).collect(),
            (0..100).map(|n| node(format!("redis-{n:02}.redis.svc"), 6379)).collect(),
        ];
        for nodes in layouts {
            let ports: BTreeSet<_> =
                nodes.iter().map(|node| preferred_port(node, &RANGE)).collect();
            assert_eq!(ports.len(), nodes.len());
        }
    }

    #[test]
    fn a_displaced_node_takes_no_other_preferred_port_and_a_full_range_leaves_it_out() {
        let nodes = [3, 7, 4, 11].map(|port| node("0.0.0.0", port));
        let mut taken = BTreeMap::new();
        assign(&nodes, &(100..=103), &mut taken, |port| port != 101);
        let ports: Vec<_> = taken.iter().map(|(port, node)| (*port, node.port)).collect();
        assert_eq!(ports, [(100, 4), (102, 7), (103, 3)]);
    }
}
