//! The PROXY protocol, by which a load balancer says whose connection it passes on.

use std::{io, net::SocketAddr};

use ppp::{v1, v2};
use tokio::io::AsyncReadExt;

use super::stream::Stream;

/// Reads the header and not a byte more. A balancer's own health check names no address.
pub async fn read(stream: &mut Stream) -> io::Result<Option<SocketAddr>> {
    const SHORTEST: usize = "PROXY UNKNOWN\r\n".len();
    const LONGEST_TEXT: usize = 107;
    let missing = || {
        io::Error::other(
            "proxy_protocol is on, but the connection began with no valid PROXY header",
        )
    };

    let mut header = vec![0; SHORTEST];
    stream.read_exact(&mut header).await?;
    if header.starts_with(v2::PROTOCOL_PREFIX) {
        header.push(stream.read_u8().await?);
        header.resize(16 + usize::from(u16::from_be_bytes([header[14], header[15]])), 0);
        stream.read_exact(&mut header[16..]).await?;
        let header = v2::Header::try_from(&header[..]).map_err(|_| missing())?;
        return Ok(match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(from) => Some((from.source_address, from.source_port).into()),
            v2::Addresses::IPv6(from) => Some((from.source_address, from.source_port).into()),
            _ => None,
        });
    }
    while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < LONGEST_TEXT {
        header.push(stream.read_u8().await?);
    }
    Ok(match v1::Header::try_from(&header[..]).map_err(|_| missing())?.addresses {
        v1::Addresses::Tcp4(from) => Some((from.source_address, from.source_port).into()),
        v1::Addresses::Tcp6(from) => Some((from.source_address, from.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}
