//! Splits a stream, gzipped or not, into lines of bounded length.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

/// Above the longest record that release 0.1.0 wrote.
const MAX_LINE: u64 = 256 << 20;

pub struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
}

impl<'a> Lines<'a> {
    pub fn new(input: impl Read + 'a) -> io::Result<Self> {
        const BUFFER: usize = 128 << 10;
        let mut input = BufReader::with_capacity(BUFFER, input);
        let bytes: Box<dyn Read> = match input.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(input)),
            _ => Box::new(input),
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { input: BufReader::with_capacity(BUFFER, Box::new(text)), line: Vec::new() })
    }

    /// The next line, trimmed. A line that is too long is cut.
    pub fn next(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        let length = (&mut self.input).take(MAX_LINE).read_until(b'\n', &mut self.line)?;
        if length as u64 == MAX_LINE && !self.line.ends_with(b"\n") {
            self.input.skip_until(b'\n')?;
        }
        Ok((length > 0).then(|| self.current()))
    }

    /// The line that [`next`](Self::next) returned last.
    pub fn current(&self) -> &[u8] {
        self.line.trim_ascii()
    }
}
