//! Clients whose sessions are over. Closing a socket with unread requests resets it, which can
//! destroy replies on their way, so each is first shut down for writing and read to its end.

use std::time::{Duration, Instant};

use mio::{Registry, event::Event};
use slab::Slab;

use super::{mailbox::ClientPermit, socket::Socket, token::Source};

/// How long a client may take to close its side.
const LINGER: Duration = Duration::from_millis(500);

/// How long it may take over the last TLS records.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ClosingClients(Slab<Closing>);

struct Closing {
    socket: Socket,
    is_shut_down: bool,
    since: Instant,
    _permit: ClientPermit,
}

impl ClosingClients {
    /// `socket` must be registered.
    pub fn add(
        &mut self,
        mut socket: Socket,
        permit: ClientPermit,
        registry: &Registry,
        now: Instant,
    ) {
        if socket.is_at_eof && !socket.has_tls() {
            return;
        }
        let entry = self.0.vacant_entry();
        // Registering anew brings a first event, which starts the closing.
        if socket.reregister(registry, Source::Closing(entry.key()).token()).is_ok() {
            entry.insert(Closing { socket, is_shut_down: false, since: now, _permit: permit });
        }
    }

    pub fn handle_event(
        &mut self,
        position: usize,
        event: &Event,
        registry: &Registry,
        buffer: &mut [u8],
    ) {
        const MOST_READS: usize = 64;
        let Some(Closing { socket, is_shut_down, since, .. }) = self.0.get_mut(position) else {
            return;
        };
        socket.handle_event(event);
        if !*is_shut_down && socket.shut_down(registry) {
            (*is_shut_down, *since) = (true, Instant::now());
        }
        (0..MOST_READS).all(|_| socket.is_readable && socket.read(buffer).is_some());
        if *is_shut_down && socket.is_at_eof {
            self.0.remove(position);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, closing| {
            now < closing.since + if closing.is_shut_down { LINGER } else { FLUSH_TIMEOUT }
        });
    }
}
