//! A client's connection, with or without TLS, that compares each reply with the expected one.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use respguard::resp::ReplyScanner;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::support::{Wire, encode, show};

pub static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
pub static REPLIES: AtomicU64 = AtomicU64::new(0);

/// A command and its expected reply. A final `…` stands for any text.
pub type Step = (String, String);

/// Makes steps from `"command" => "reply"` pairs, each a format string.
macro_rules! steps {
    ($($command:literal => $reply:literal),* $(,)?) => {
        Vec::from([$((format!($command), format!($reply))),*])
    };
}
pub(crate) use steps;

/// The connection closed, or the proxy said that it has no server. Holds the details.
pub struct Closed(pub String);

/// How to reach a proxy.
pub struct Endpoint {
    pub address: String,
    pub tls: Option<Arc<ClientConfig>>,
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub struct Connection {
    stream: Box<dyn Stream>,
    unread: Vec<u8>,
}

impl Connection {
    pub fn open(endpoint: &Endpoint) -> Self {
        CONNECTIONS.fetch_add(1, Relaxed);
        let socket: TcpStream = Wire::connect(&endpoint.address).socket.into();
        let stream: Box<dyn Stream> = match endpoint.tls.clone() {
            Some(config) => {
                let tls = ClientConnection::new(config, "localhost".try_into().unwrap());
                Box::new(StreamOwned::new(tls.unwrap(), socket))
            }
            None => Box::new(socket),
        };
        Self { stream, unread: Vec::new() }
    }

    /// Sends the commands in one write.
    pub fn pipeline(&mut self, steps: &[Step]) -> Result<(), Closed> {
        self.send(&steps.iter().map(|(command, _)| command).collect::<Vec<_>>())?;
        steps.iter().try_for_each(|(command, reply)| self.expect(command, reply))
    }

    /// Sends each command once the one before it has been answered.
    pub fn in_turn(&mut self, steps: &[Step]) -> Result<(), Closed> {
        steps.chunks(1).try_for_each(|step| self.pipeline(step))
    }

    pub fn call(&mut self, command: &str) -> Result<String, Closed> {
        self.send(&[command])?;
        self.reply(command)
    }

    pub fn send(&mut self, commands: &[impl AsRef<str>]) -> Result<(), Closed> {
        let sent = self.stream.write_all(&encode(commands)).and_then(|()| self.stream.flush());
        sent.map_err(|error| Closed(format!("{error}, at {:.80}", commands[0].as_ref())))
    }

    pub fn expect(&mut self, command: &str, expected: &str) -> Result<(), Closed> {
        let reply = self.reply(command)?;
        let is_right = match expected.strip_suffix('…') {
            Some(start) => reply.starts_with(start),
            None => reply == expected,
        };
        assert!(is_right, "{command:.200} gave {reply:.400} instead of {expected:.400}");
        Ok(())
    }

    fn reply(&mut self, command: &str) -> Result<String, Closed> {
        let (mut scanner, mut scanned) = (ReplyScanner::default(), 0);
        let length = loop {
            if scanned == self.unread.len() {
                self.fill(command)?;
            }
            match scanner.scan(&self.unread[scanned..]).unwrap() {
                Some(length) => break scanned + length,
                None => scanned = self.unread.len(),
            }
        };
        let reply = show(self.unread.drain(..length).as_slice());
        if reply.starts_with("-ERR respguard[upstream]") {
            return Err(Closed(reply));
        }
        REPLIES.fetch_add(1, Relaxed);
        Ok(reply)
    }

    fn fill(&mut self, command: &str) -> Result<(), Closed> {
        let mut buffer = [0; 16 * 1024];
        match self.stream.read(&mut buffer).map_err(|error| error.kind()) {
            Err(ErrorKind::WouldBlock) => panic!("{command:.200} got no reply"),
            Err(ErrorKind::Interrupted) => self.fill(command),
            Ok(0) | Err(_) => Err(Closed(format!("no reply to {command:.80}"))),
            Ok(length) => {
                self.unread.extend_from_slice(&buffer[..length]);
                Ok(())
            }
        }
    }
}
