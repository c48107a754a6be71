//! Cuts what the server sends into frames, and passes a large one on as it comes.

use std::borrow::Cow;

use super::output::Output;
use crate::resp::{Garbled, Reply, ReplyScanner};

/// How much of a streamed frame is kept for the rules to look at.
const KEPT_OF_STREAMED: usize = 128;

#[derive(Debug, Default)]
pub struct Frames {
    scanner: ReplyScanner,
    /// The length so far of a frame that has not all arrived.
    size: usize,
    kept: Vec<u8>,
    streams: bool,
    /// What the server sends is not RESP.
    pub is_raw: bool,
}

pub struct Frame<'a> {
    /// All of it, or only its start if it was streamed.
    kept: Cow<'a, [u8]>,
    size: usize,
    elements: u64,
    pub was_streamed: bool,
}

impl Frames {
    /// A frame that `streams` goes to the client as it comes. With `is_header`, it ends with its
    /// first line, so that an array's elements come as frames.
    #[inline]
    pub fn begin(&mut self, streams: bool, is_header: bool) {
        self.streams = streams;
        if is_header {
            self.scanner.stop_after_header();
        }
    }

    /// Moves the next part of the frame from `bytes`, and returns the frame if that was its last.
    #[inline(always)]
    pub fn read<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        output: &mut Output,
    ) -> Result<Option<Frame<'a>>, Garbled> {
        let end = self.scanner.scan(bytes)?;
        let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
        let is_whole = end.is_some() && !self.has_begun();
        (*bytes, self.size) = (rest, self.size + piece.len());
        if self.streams {
            output.reply(piece);
        }
        if !is_whole {
            let room = if self.streams { KEPT_OF_STREAMED - self.kept.len() } else { usize::MAX };
            self.kept.extend_from_slice(&piece[..piece.len().min(room)]);
        }
        Ok(end.map(|_| Frame {
            kept: if is_whole { piece.into() } else { std::mem::take(&mut self.kept).into() },
            size: std::mem::take(&mut self.size),
            elements: self.scanner.elements(),
            was_streamed: self.streams,
        }))
    }

    /// How many of the next bytes would go to the client without a look at them.
    #[inline]
    pub fn skippable(&self) -> usize {
        if self.streams && self.kept.len() == KEPT_OF_STREAMED {
            self.scanner.skippable()
        } else {
            0
        }
    }

    pub fn skip(&mut self, length: usize) {
        self.size += length;
        self.scanner.skip(length);
    }

    #[inline]
    pub fn has_begun(&self) -> bool {
        self.size > 0
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.kept.len()
    }
}

impl Frame<'_> {
    #[inline]
    pub fn reply(&self) -> Reply<'_> {
        Reply::measured(&self.kept, self.size, self.elements)
    }
}
