//! Moves a large string from the server's socket to a client's without copying it.

use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use super::socket::Socket;

/// Below this, the second system call costs more than the copies.
const LEAST: usize = 64 * 1024;

/// Each piece wakes the reader, so pieces of a quarter of this size gain nothing over copying.
const PIECE: usize = 1 << 20;

/// The pipe that the bytes pass through. It is empty again before it serves another client.
#[derive(Default)]
pub struct Splicer {
    /// The ends for reading and for writing, made when they are first needed.
    pipe: Option<(OwnedFd, OwnedFd)>,
    /// How many bytes the client has not taken.
    left: usize,
}

impl Splicer {
    /// Returns how many bytes reached `to`. Then call [`take_rest`](Self::take_rest).
    pub fn splice(&mut self, from: &Socket, to: &Socket, most: usize) -> usize {
        let Some((from, to)) = from.plain().zip(to.plain()).filter(|_| most >= LEAST) else {
            return 0;
        };
        if self.pipe.is_none() {
            self.pipe = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok();
            self.pipe.iter().for_each(|(_, input)| _ = fcntl_setpipe_size(input, PIECE));
        }
        // After an error or at the end of a stream, the next read or write finds the same.
        let (Some((output, input)), flags) = (&self.pipe, SpliceFlags::NONBLOCK) else { return 0 };
        let Ok(taken @ 1..) = splice(from, None, input, None, most.min(PIECE), flags) else {
            return 0;
        };
        let moved = splice(output, None, to, None, taken, flags).unwrap_or(0);
        self.left = taken - moved;
        moved
    }

    /// The bytes that left the server's socket and that the client had no room for. If they cannot
    /// be read there are none, which ends the connection.
    #[inline]
    pub fn take_rest(&mut self) -> Option<Vec<u8>> {
        let (output, _) = self.pipe.as_ref().filter(|_| self.left > 0)?;
        let mut rest = vec![0; std::mem::take(&mut self.left)];
        if rustix::io::read(output, &mut rest) != Ok(rest.len()) {
            (self.pipe, rest) = (None, Vec::new());
        }
        Some(rest)
    }
}
