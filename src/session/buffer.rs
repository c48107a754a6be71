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

/// Appends `bytes`, with room to spare if the buffer is new.
#[inline]
pub fn append(buffer: &mut BytesMut, bytes: &[u8]) {
    const LEAST: usize = 512;
    if buffer.capacity() == 0 && !bytes.is_empty() {
        *buffer = BytesMut::with_capacity(bytes.len().max(LEAST));
    }
    buffer.extend_from_slice(bytes);
}
