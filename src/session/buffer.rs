//! Keeps an idle client's buffers small.

use bytes::{Buf, BytesMut};

/// A larger buffer is freed as soon as it is empty, so that all clients reuse the same memory.
const KEPT_CAPACITY: usize = 2048;

/// Drops the first `count` bytes.
#[inline]
pub fn consume(buffer: &mut BytesMut, count: usize) {
    if count < buffer.len() {
        buffer.advance(count);
        // Else a small remainder would pin a huge buffer, unseen by the limits.
        if count > buffer.len().max(4 << 20) {
            *buffer = BytesMut::from(&buffer[..]);
        }
    } else if buffer.capacity() > KEPT_CAPACITY {
        *buffer = BytesMut::new();
    } else {
        buffer.clear();
    }
}

/// Frees all room to spare, unless that would mean a long copy.
pub fn shrink(buffer: &mut BytesMut) {
    if buffer.len() <= KEPT_CAPACITY {
        *buffer = BytesMut::from(&buffer[..]);
    }
}
