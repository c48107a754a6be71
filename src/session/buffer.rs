//! Buffers that hold memory only while they hold bytes.

use bytes::{Buf, BytesMut};

/// Drops the first `count` bytes. The allocator hands the freed memory to the next client, so it
/// stays in the processor's cache however many clients there are.
#[inline]
pub fn consume(buffer: &mut BytesMut, count: usize) {
    if count == buffer.len() {
        *buffer = BytesMut::new();
    } else {
        buffer.advance(count);
        // A small remainder would keep a huge allocation alive, unseen by the limits.
        if count > buffer.len().max(4 << 20) {
            *buffer = BytesMut::from(&buffer[..]);
        }
    }
}

/// Takes the first `count` bytes out without copying them.
pub fn split_front(buffer: &mut BytesMut, count: usize) -> BytesMut {
    let front = buffer.split_to(count);
    // As above, a small remainder must not keep the whole allocation alive.
    if count > buffer.len() {
        *buffer = BytesMut::from(&buffer[..]);
    }
    front
}

/// Appends `bytes`, with room to spare.
#[inline]
pub fn append(buffer: &mut BytesMut, bytes: &[u8]) {
    reserve(buffer, bytes.len());
    buffer.extend_from_slice(bytes);
}

/// Appends `bytes` to a buffer that is expected to reach `length`. Growing in few steps saves copies
/// and memory, but a length that a client only announces must not be allocated at once.
pub fn append_toward(buffer: &mut BytesMut, bytes: &[u8], length: usize) {
    const MOST_GROWTH: usize = 8;
    /// For the arguments and requests that follow a large value.
    const SPARE: usize = 16 * 1024;
    let needed = buffer.len() + bytes.len();
    if buffer.capacity() < needed && needed < length {
        buffer.reserve((length + SPARE).min(needed * MOST_GROWTH) - buffer.len());
    }
    buffer.extend_from_slice(bytes);
}

/// Grows a small buffer in large steps, since it is allocated anew for each pipeline.
#[inline]
pub fn reserve(buffer: &mut BytesMut, more: usize) {
    const LEAST: usize = 512;
    const SMALL: usize = 4096;
    if buffer.capacity() == 0 && more > 0 {
        *buffer = BytesMut::with_capacity(more.max(LEAST));
    } else if buffer.capacity() - buffer.len() < more {
        buffer.reserve(more.max(SMALL.saturating_sub(buffer.len())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_grows_in_few_steps_and_in_proportion_to_what_has_arrived() {
        let (mut buffer, mut capacities, length) = (BytesMut::new(), Vec::new(), 40 << 20);
        while buffer.len() < length {
            append_toward(&mut buffer, &[0; 64 << 10], length);
            assert!(buffer.capacity() <= 8 * buffer.len());
            capacities.push(buffer.capacity());
        }
        capacities.dedup();
        assert!(capacities.len() <= 4, "{capacities:?}");
    }
}
