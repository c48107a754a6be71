use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    os::unix::net::UnixStream,
};

use bytes::BytesMut;
use respguard::resp::{self, ReplyScanner, RequestReader};
use socket2::Socket;

use super::PATIENCE;

/// A raw connection. Commands are written as in redis-cli, and replies shown with `¶` for CRLF.
pub struct Wire {
    pub socket: Socket,
    unread: Vec<u8>,
    /// Applies to each command before it is sent.
    pub(super) translate: fn(&str) -> String,
}

impl Wire {
    /// `address` is `host:port` or `unix://path`.
    #[track_caller]
    pub fn connect(address: &str) -> Self {
        Self::try_connect(address).unwrap()
    }

    pub fn try_connect(address: &str) -> io::Result<Self> {
        let socket = match address.strip_prefix("unix://") {
            Some(path) => UnixStream::connect(path)?.into(),
            None => TcpStream::connect(address)
                .and_then(|stream| stream.set_nodelay(true).map(|()| stream))?
                .into(),
        };
        Ok(Self::over(socket))
    }

    pub fn over(socket: Socket) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { socket, unread: Vec::new(), translate: str::to_owned }
    }

    /// Sends one command and returns its reply.
    #[track_caller]
    pub fn call(&mut self, line: &str) -> String {
        self.send(&[line]).reply()
    }

    /// Like [`call`](Self::call), but `None` if the connection closes.
    pub fn try_call(&mut self, line: &str) -> Option<String> {
        self.socket.write_all(&encode(&[(self.translate)(line)])).ok()?;
        self.frame().map(|frame| show(&frame))
    }

    #[track_caller]
    pub fn integer(&mut self, line: &str) -> i64 {
        let reply = self.call(line);
        reply.trim_matches([':', '¶']).parse().unwrap_or_else(|_| panic!("{line} gave {reply}"))
    }

    /// Sends the commands in one write, and returns a reply for each.
    #[track_caller]
    pub fn pipeline(&mut self, lines: &[impl AsRef<str>]) -> Vec<String> {
        self.send(lines).replies(lines.len())
    }

    /// Sends the commands in one write.
    #[track_caller]
    pub fn send(&mut self, lines: &[impl AsRef<str>]) -> &mut Self {
        let lines: Vec<_> = lines.iter().map(|line| (self.translate)(line.as_ref())).collect();
        self.write(&encode(&lines))
    }

    #[track_caller]
    pub fn write(&mut self, bytes: &[u8]) -> &mut Self {
        self.socket.write_all(bytes).unwrap();
        self
    }

    pub fn half_close(&mut self) -> &mut Self {
        _ = self.socket.shutdown(Shutdown::Write);
        self
    }

    #[track_caller]
    pub fn reply(&mut self) -> String {
        show(&self.frame().expect("the connection closed"))
    }

    #[track_caller]
    pub fn replies(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.reply()).collect()
    }

    /// The next frame, or `None` if the connection closes first.
    pub fn frame(&mut self) -> Option<Vec<u8>> {
        let (mut scanner, mut scanned) = (ReplyScanner::default(), 0);
        loop {
            if scanned == self.unread.len() && !self.fill() {
                return None;
            } else if let Some(length) = scanner.scan(&self.unread[scanned..]).unwrap() {
                return Some(self.unread.drain(..scanned + length).collect());
            }
            scanned = self.unread.len();
        }
    }

    /// Everything up to `end`, whether it is well-formed or not.
    #[track_caller]
    pub fn until(&mut self, end: &str) -> String {
        while !self.unread.ends_with(end.as_bytes()) {
            assert!(self.fill(), "the connection closed after {}", show(&self.unread));
        }
        show(&std::mem::take(&mut self.unread))
    }

    /// Everything until the connection closes.
    pub fn rest(&mut self) -> String {
        while self.fill() {}
        show(&std::mem::take(&mut self.unread))
    }

    fn fill(&mut self) -> bool {
        let mut buffer = [0; 16 * 1024];
        let length = match self.socket.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return self.fill(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                panic!("no reply came after {:?}", show(&self.unread))
            }
            result => result.unwrap_or(0),
        };
        self.unread.extend_from_slice(&buffer[..length]);
        length > 0
    }
}

/// Turns commands, quoted as in redis-cli, into RESP.
pub fn encode(lines: &[impl AsRef<str>]) -> Vec<u8> {
    let (mut reader, mut bytes) = (RequestReader::default(), BytesMut::new());
    for line in lines {
        let inline = format!("{}\n", line.as_ref());
        resp::encode_request(
            &mut bytes,
            reader.reread(inline.as_bytes()).expect("balanced quotes").args(),
        );
    }
    bytes.into()
}

/// The text of a bulk string as [`show`] gives it.
#[track_caller]
pub fn payload(reply: &str) -> &str {
    reply.split('¶').nth(1).expect("a bulk string")
}

pub fn show(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace("\r\n", "¶")
}
