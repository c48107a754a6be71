//! Reads requests, resuming where the last read stopped.

use std::ops::Range;

use bytes::BytesMut;

use super::{encode_bulk, encode_header, encode_request, inline, parse_integer, plain_length};

/// The longest inline command or header line, as in Redis.
const MAX_LINE: usize = 64 * 1024;

/// One request in canonical RESP, with at least one argument.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    bytes: &'a [u8],
    args: &'a [Range<u32>],
    /// How many bytes of its long values are left out.
    omitted: u32,
}

impl<'a> Request<'a> {
    /// A request whose name is empty.
    pub const EMPTY: Self =
        Self { bytes: b"*1\r\n$0\r\n\r\n", args: &[Range { start: 8, end: 8 }], omitted: 0 };

    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// For a request that was kept with its long values cut short.
    pub fn sent_as(self, size: u32) -> Self {
        Self { omitted: size.saturating_sub(self.bytes.len() as u32), ..self }
    }

    pub fn sent_size(&self) -> usize {
        self.bytes.len() + self.omitted as usize
    }

    /// How many arguments there are, the name included.
    #[inline]
    pub fn arg_count(&self) -> usize {
        self.args.len()
    }

    #[inline]
    pub fn arg(&self, index: usize) -> Option<&'a [u8]> {
        self.args.get(index).map(|span| &self.bytes[span.start as usize..span.end as usize])
    }

    pub fn args(&self) -> impl Iterator<Item = &'a [u8]> + Clone + use<'a> {
        let request = *self;
        (0..self.arg_count()).filter_map(move |index| request.arg(index))
    }

    /// Appends the request to `out`, with more arguments at its end.
    #[inline]
    pub fn encode_extended(&self, more: &[&[u8]], out: &mut BytesMut) {
        let header = self.bytes.iter().position(|&byte| byte == b'$').unwrap_or_default();
        encode_header(out, b'*', self.arg_count() + more.len());
        out.extend_from_slice(&self.bytes[header..]);
        more.iter().for_each(|arg| encode_bulk(out, arg));
    }
}

/// What [`RequestReader::read`] found. A length is how much of the input it took.
#[derive(Debug)]
pub enum Read<'a> {
    Request(Request<'a>, usize),
    /// A blank line or `*0`, which Redis does not answer.
    Empty(usize),
    Partial,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestLimits {
    pub args: usize,
    pub arg_bytes: usize,
    /// Under 4 GiB, since positions are 32 bits.
    pub bytes: usize,
}

impl RequestLimits {
    /// For requests that were read before, or that the proxy made.
    pub const NONE: Self =
        Self { args: usize::MAX, arg_bytes: u32::MAX as usize, bytes: u32::MAX as usize };
}

/// Input that is not a request, or is over a limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProtocolError {
    UnbalancedQuotes,
    InlineTooBig,
    CountLineTooBig,
    LengthLineTooBig,
    InvalidCount,
    InvalidLength,
    ExpectedBulk(u8),
    TooManyArgsBeforeLogin,
    ArgTooBigBeforeLogin,
    TooManyArgs,
    RequestTooBig,
}

impl ProtocolError {
    /// The error's text, in Redis's words wherever Redis has the same error.
    pub fn text(self) -> Vec<u8> {
        let cause: &[u8] = match self {
            Self::UnbalancedQuotes => b"unbalanced quotes in request",
            Self::InlineTooBig => b"too big inline request",
            Self::CountLineTooBig => b"too big mbulk count string",
            Self::LengthLineTooBig => b"too big bulk count string",
            Self::InvalidCount => b"invalid multibulk length",
            Self::InvalidLength => b"invalid bulk length",
            Self::ExpectedBulk(byte) => &[b"expected '$', got '", &[byte][..], b"'"].concat(),
            Self::TooManyArgsBeforeLogin => b"unauthenticated multibulk length",
            Self::ArgTooBigBeforeLogin => b"unauthenticated bulk length",
            Self::TooManyArgs => b"more arguments than respguard's limits.arguments",
            Self::RequestTooBig => b"request larger than respguard's limits.request",
        };
        [b"ERR Protocol error: ", cause].concat()
    }
}

/// Parses in linear time however the input is cut, and allocates only to grow its list of arguments.
#[derive(Debug, Default)]
pub struct RequestReader {
    args: Vec<Range<u32>>,
    /// The count in the `*` header; 0 between requests.
    expected: usize,
    /// Where the next header, or the awaited payload, starts.
    position: usize,
    /// The length of the payload that has not all arrived.
    awaited: Option<usize>,
    /// How much of the current line is known to hold no terminator.
    searched: usize,
    /// Redis skips terminators unchecked; such a request is encoded afresh.
    sloppy: bool,
    canonical: BytesMut,
}

impl RequestReader {
    /// Reads the request at the start of `input`. After [`Read::Partial`], call again with the same
    /// bytes and more.
    #[inline(always)]
    pub fn read<'a>(
        &'a mut self,
        input: &'a [u8],
        limits: &RequestLimits,
    ) -> Result<Read<'a>, ProtocolError> {
        match self.read_whole(input, limits) {
            Some(length) => Ok(Read::Request(
                Request { bytes: &input[..length], args: &self.args, omitted: 0 },
                length,
            )),
            None => self.read_any(input, limits),
        }
    }

    /// The usual case: a request that is canonical, within the limits and all there. Returns its length.
    #[inline(always)]
    fn read_whole(&mut self, input: &[u8], limits: &RequestLimits) -> Option<usize> {
        let (b'*', 0, 0) = (input.first()?, self.expected, self.searched) else { return None };
        let (count, mut at) =
            plain_length(input, 1).filter(|&(count, _)| (1..=limits.args).contains(&count))?;
        self.args.clear();
        for _ in 0..count {
            let (length, start) = plain_length(input, at + 1).filter(|_| input[at] == b'$')?;
            at = start + length + 2;
            input.get(at - 2..at).filter(|&terminator| terminator == b"\r\n")?;
            self.args.push(start as u32..(start + length) as u32);
        }
        (at <= limits.bytes.min(limits.arg_bytes)).then_some(at)
    }

    fn read_any<'a>(
        &'a mut self,
        input: &'a [u8],
        limits: &RequestLimits,
    ) -> Result<Read<'a>, ProtocolError> {
        if self.expected == 0 {
            match input.first() {
                None => return Ok(Read::Partial),
                Some(b'*') => {}
                Some(_) => return self.read_inline(input),
            }
            (self.position, self.sloppy) = (0, false);
            let Some(count) = self.header(input, b'*')? else { return Ok(Read::Partial) };
            if count <= 0 {
                return Ok(Read::Empty(self.position));
            } else if count > i64::from(i32::MAX) {
                return Err(ProtocolError::InvalidCount);
            }
            self.expected = count as usize;
            self.args.clear();
        }
        if !self.read_args(input, limits)? {
            return Ok(Read::Partial);
        }
        self.expected = 0;
        let length = self.position;
        if self.sloppy {
            let spans = std::mem::take(&mut self.args);
            return self
                .canonicalize(Request { bytes: input, args: &spans, omitted: 0 }.args(), length);
        }
        Ok(Read::Request(Request { bytes: &input[..length], args: &self.args, omitted: 0 }, length))
    }

    /// Reads a whole canonical request that was read before or that the proxy made.
    #[inline]
    pub fn reread<'a>(&'a mut self, input: &'a [u8]) -> Option<Request<'a>> {
        match self.read(input, &RequestLimits::NONE) {
            Ok(Read::Request(request, _)) => Some(request),
            _ => None,
        }
    }

    /// The error that Redis gives a client that has not logged in, for the partial request.
    pub fn excess_before_login(&self) -> Option<ProtocolError> {
        let too_big = |length: usize| length > 16 * 1024;
        if self.expected > 10 {
            Some(ProtocolError::TooManyArgsBeforeLogin)
        } else if self.expected > 0
            && (self.awaited.is_some_and(too_big) || self.args.iter().any(|arg| too_big(arg.len())))
        {
            Some(ProtocolError::ArgTooBigBeforeLogin)
        } else {
            None
        }
    }

    /// The bytes held for a half-read request. With short arguments they outweigh the request itself.
    #[inline]
    pub fn bytes(&self) -> usize {
        if self.expected == 0 { 0 } else { size_of_val(&self.args[..]) }
    }

    /// How long the request is at least, by the header of the argument that is still arriving.
    #[inline]
    pub fn announced_length(&self) -> usize {
        self.awaited.map_or(0, |length| self.position + length)
    }

    /// Whether the next read must go on with the same request.
    #[inline]
    pub fn is_partial(&self) -> bool {
        self.expected > 0 || self.searched > 0
    }

    /// Returns whether all of the arguments are in.
    fn read_args(&mut self, input: &[u8], limits: &RequestLimits) -> Result<bool, ProtocolError> {
        while self.args.len() < self.expected {
            let length = match self.awaited.take() {
                Some(length) => length,
                None => match self.header(input, b'$')? {
                    None => return Ok(false),
                    Some(length) if length as u64 <= limits.arg_bytes as u64 => length as usize,
                    Some(_) => return Err(ProtocolError::InvalidLength),
                },
            };
            let end = self.position + length;
            if end + 2 > limits.bytes {
                return Err(ProtocolError::RequestTooBig);
            } else if self.args.len() >= limits.args {
                return Err(ProtocolError::TooManyArgs);
            }
            let Some(terminator) = input.get(end..end + 2) else {
                self.awaited = Some(length);
                return Ok(false);
            };
            self.sloppy |= terminator != b"\r\n";
            self.args.push(self.position as u32..end as u32);
            self.position = end + 2;
        }
        Ok(true)
    }

    /// Reads the number of a `*` or `$` line.
    fn header(&mut self, input: &[u8], kind: u8) -> Result<Option<i64>, ProtocolError> {
        let (too_big, invalid) = match kind {
            b'*' => (ProtocolError::CountLineTooBig, ProtocolError::InvalidCount),
            _ => (ProtocolError::LengthLineTooBig, ProtocolError::InvalidLength),
        };
        let line = &input[self.position..];
        let Some(end) = self.find(b'\r', line, too_big)? else { return Ok(None) };
        let Some(&after) = line.get(end + 1) else { return Ok(None) };
        if line[0] != kind {
            return Err(ProtocolError::ExpectedBulk(line[0]));
        }
        self.sloppy |= after != b'\n';
        self.position += end + 2;
        parse_integer(&line[1..end]).map(Some).ok_or(invalid)
    }

    fn read_inline<'a>(&'a mut self, input: &[u8]) -> Result<Read<'a>, ProtocolError> {
        let Some(end) = self.find(b'\n', input, ProtocolError::InlineTooBig)? else {
            return Ok(Read::Partial);
        };
        let args = inline::split(&input[..end]).ok_or(ProtocolError::UnbalancedQuotes)?;
        self.canonicalize(args.iter().map(Vec::as_slice), end + 1)
    }

    /// Finds the end of a line. Redis searches with C string functions, so a NUL hides the end.
    fn find(
        &mut self,
        terminator: u8,
        line: &[u8],
        too_big: ProtocolError,
    ) -> Result<Option<usize>, ProtocolError> {
        let from = std::mem::take(&mut self.searched);
        let found = memchr::memchr2(terminator, 0, &line[from..]).map(|offset| from + offset);
        match found {
            Some(end) if line[end] == terminator => return Ok(found),
            _ if line.len() > MAX_LINE => return Err(too_big),
            _ => self.searched = found.unwrap_or(line.len()),
        }
        Ok(None)
    }

    #[cold]
    fn canonicalize<'a, 'b>(
        &'a mut self,
        args: impl Iterator<Item = &'b [u8]> + Clone,
        length: usize,
    ) -> Result<Read<'a>, ProtocolError> {
        self.canonical.clear();
        encode_request(&mut self.canonical, args);
        let mut reader = Self::default();
        if reader.reread(&self.canonical).is_none() {
            return Ok(Read::Empty(length));
        }
        self.args = reader.args;
        Ok(Read::Request(Request { bytes: &self.canonical, args: &self.args, omitted: 0 }, length))
    }
}
