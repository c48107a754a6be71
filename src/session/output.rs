//! The bytes that are due to the client.
//!
//! The server answers every command, so that the proxy sees each outcome. What the client has turned
//! off with CLIENT REPLY is dropped here, by the same three flags that Redis has.

use bytes::BytesMut;

use super::{HIGH_WATER, buffer, state::ReplyMode};
use crate::resp::encode_error;

#[derive(Default)]
pub struct Output {
    bytes: BytesMut,
    /// The bytes from here on wait until TTLs are attached.
    held_from: Option<usize>,
    is_off: bool,
    skips: bool,
    skips_next: bool,
}

impl Output {
    /// Adds all or part of the reply to a command.
    #[inline]
    pub fn reply(&mut self, bytes: &[u8]) {
        if !(self.is_off || self.skips) {
            self.push(bytes);
        }
    }

    pub fn error(&mut self, text: &[u8]) {
        let mut error = BytesMut::new();
        encode_error(&mut error, text);
        self.reply(&error);
    }

    /// Adds a frame that CLIENT REPLY does not affect.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        buffer::append(&mut self.bytes, bytes);
    }

    /// Call after each request, an empty one too, but not after the commands inside EXEC.
    #[inline]
    pub fn end_request(&mut self) {
        self.skips = std::mem::take(&mut self.skips_next);
    }

    #[inline]
    pub fn skips(&self) -> bool {
        self.skips
    }

    /// Whether the next bytes of a reply would be the next that the client gets.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.is_empty() && !(self.is_off || self.skips || self.is_held())
    }

    pub fn set_mode(&mut self, mode: ReplyMode) {
        match mode {
            ReplyMode::On => (self.is_off, self.skips) = (false, false),
            ReplyMode::Off => self.is_off = true,
            ReplyMode::Skip => self.skips_next |= !self.is_off,
        }
    }

    /// Does what RESET does.
    pub fn reset_mode(&mut self) {
        (self.is_off, self.skips_next) = (false, false);
    }

    /// Drops no more replies, and returns the argument of CLIENT REPLY that has the server do so.
    pub fn take_mode(&mut self) -> Option<&'static [u8]> {
        let (is_off, skips) = (std::mem::take(&mut self.is_off), std::mem::take(&mut self.skips));
        if is_off { Some(b"OFF") } else { skips.then_some(b"SKIP") }
    }

    pub fn hold(&mut self) {
        self.held_from.get_or_insert(self.bytes.len());
    }

    #[inline]
    pub fn release(&mut self) {
        self.held_from = None;
    }

    /// Replies wait for TTLs, but never so many that the client could pass a buffer limit.
    #[inline]
    pub fn release_if_large(&mut self) {
        self.held_from.take_if(|held_from| self.bytes.len() - *held_from > HIGH_WATER);
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held_from.is_some()
    }

    #[inline]
    pub fn due(&self) -> &[u8] {
        &self.bytes[..self.held_from.unwrap_or(self.bytes.len())]
    }

    #[inline]
    pub fn has_due(&self) -> bool {
        self.held_from.unwrap_or(self.bytes.len()) > 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.due().len() >= HIGH_WATER
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn advance(&mut self, sent: usize) {
        buffer::consume(&mut self.bytes, sent);
        self.held_from = self.held_from.map(|held_from| held_from - sent);
    }
}
