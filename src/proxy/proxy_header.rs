//! The PROXY protocol, by which a load balancer says whose connection it passes on.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use tokio::io::{AsyncRead, AsyncReadExt};

const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const SHORTEST_HEADER: usize = "PROXY UNKNOWN\r\n".len();
const LONGEST_V1_HEADER: usize = 107;

/// Reads the header and not a byte more. A balancer's own health check names no address.
pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let mut header = vec![0; SHORTEST_HEADER];
    stream.read_exact(&mut header).await?;
    let parsed = if let Some(&[command, family, length_high]) = header.strip_prefix(V2_SIGNATURE) {
        let mut block = vec![0; u16::from_be_bytes([length_high, stream.read_u8().await?]).into()];
        stream.read_exact(&mut block).await?;
        parse_v2(command, family, &block)
    } else {
        while header.starts_with(b"PROXY ")
            && !header.ends_with(b"\r\n")
            && header.len() < LONGEST_V1_HEADER
        {
            header.push(stream.read_u8().await?);
        }
        parse_v1(&header)
    };
    parsed.ok_or_else(|| {
        io::Error::other(
            "proxy_protocol is on, but the connection began with no valid PROXY header",
        )
    })
}

/// `None` if the header is invalid, and `Some(None)` if it names no source.
fn parse_v1(header: &[u8]) -> Option<Option<SocketAddr>> {
    let line = header.strip_prefix(b"PROXY ")?.strip_suffix(b"\r\n")?;
    // The specification has the receiver ignore whatever follows UNKNOWN.
    if line.starts_with(b"UNKNOWN") {
        return Some(None);
    }
    let words: Vec<_> = str::from_utf8(line).ok()?.split(' ').collect();
    let [family @ ("TCP4" | "TCP6"), source, destination, source_port, destination_port] =
        words[..]
    else {
        return None;
    };
    let address = |ip: &str, port: &str| {
        let ip = ip.parse::<IpAddr>().ok().filter(|ip| ip.is_ipv4() == (family == "TCP4"))?;
        // A sign or a leading zero is not allowed.
        let port = port.parse::<u16>().ok().filter(|number| number.to_string() == port)?;
        Some(SocketAddr::new(ip, port))
    };
    address(destination, destination_port).and(address(source, source_port)).map(Some)
}

/// Returns what [`parse_v1`] does. `block` holds the addresses and any further fields.
fn parse_v2(command: u8, family: u8, block: &[u8]) -> Option<Option<SocketAddr>> {
    const LOCAL: u8 = 0x20;
    const PROXY: u8 = 0x21;
    match (command, family >> 4, family & 0xf) {
        // With LOCAL the receiver must discard the family and the block.
        (LOCAL, _, _) => Some(None),
        (PROXY, 1, 1 | 2) => source::<4>(block).map(Some),
        (PROXY, 2, 1 | 2) => source::<16>(block).map(Some),
        (PROXY, 0..=3, 0..=2) => Some(None),
        _ => None,
    }
}

/// The block starts with two addresses of `N` bytes and then their two ports.
fn source<const N: usize>(block: &[u8]) -> Option<SocketAddr>
where
    IpAddr: From<[u8; N]>,
{
    let &[high, low, _, _] = block.get(2 * N..)?.first_chunk()?;
    Some(SocketAddr::new((*block.first_chunk::<N>()?).into(), u16::from_be_bytes([high, low])))
}
