//! Requests paired with the bytes that must come back, and a blocking client that checks them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// How long anything may stay silent before the trial fails.
pub const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Batch {
    pub request: Vec<u8>,
    pub reply: Vec<u8>,
    pub commands: usize,
}

impl Batch {
    pub fn of(command: &[&str], reply: &str) -> Self {
        let mut batch = Self::default();
        batch.push(command, reply);
        batch
    }

    pub fn push(&mut self, command: &[&str], reply: &str) {
        self.request.extend_from_slice(array(command.iter()).as_bytes());
        self.reply.extend_from_slice(reply.as_bytes());
        self.commands += 1;
    }
}

pub struct Client(TcpStream);

impl Client {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).context("cannot connect")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self(stream))
    }

    pub fn connect_with(address: SocketAddr, greeting: &[Batch]) -> Result<Self> {
        let mut client = Self::connect(address)?;
        greeting.iter().try_for_each(|batch| client.exchange(batch))?;
        Ok(client)
    }

    pub fn exchange(&mut self, batch: &Batch) -> Result<()> {
        self.0.write_all(&batch.request)?;
        self.expect(&batch.reply)
    }

    pub fn expect(&mut self, mut expected: &[u8]) -> Result<()> {
        let mut buffer = [0; 4096];
        while !expected.is_empty() {
            let wanted = expected.len().min(buffer.len());
            let length = self.0.read(&mut buffer[..wanted]).context("no reply")?;
            expected = check(&buffer[..length], expected)?;
        }
        Ok(())
    }

    /// HELLO's reply differs from server to server, so a PING marks where it ends.
    pub fn switch_to_resp3(&mut self) -> Result<()> {
        let mut hello = Batch::of(&["HELLO", "3"], "%");
        hello.push(&["PING"], "");
        self.exchange(&hello)?;
        let (mut reply, mut buffer) = (Vec::new(), [0; 512]);
        while !reply.ends_with(b"+PONG\r\n") {
            let length = self.0.read(&mut buffer)?;
            ensure!(length > 0 && reply.len() < 1 << 16, "no end to HELLO's reply");
            reply.extend_from_slice(&buffer[..length]);
        }
        Ok(())
    }

    pub fn into_stream(self) -> TcpStream {
        self.0
    }
}

/// Compares one read with what is expected, and returns what has still to come.
pub fn check<'a>(received: &[u8], expected: &'a [u8]) -> Result<&'a [u8]> {
    ensure!(!received.is_empty(), "the connection closed");
    expected.strip_prefix(received).with_context(|| {
        let same = received.iter().zip(expected).take_while(|(got, wanted)| got == wanted).count();
        let excerpt = |bytes: &[u8]| {
            bytes[same.saturating_sub(20)..bytes.len().min(same + 200)].escape_ascii().to_string()
        };
        format!("wrong reply: got \"{}\", expected \"{}\"", excerpt(received), excerpt(expected))
    })
}

pub fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

pub fn array(items: impl ExactSizeIterator<Item = impl AsRef<str>>) -> String {
    let mut text = format!("*{}\r\n", items.len());
    text.extend(items.map(|item| bulk(item.as_ref())));
    text
}
