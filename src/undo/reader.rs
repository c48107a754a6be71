//! Reads one undo file, and goes on after damage.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    ops::Range,
    path::Path,
};

use bytes::{Buf, BytesMut};

use super::{
    folder::id_in_name,
    format::{FORMAT_VERSION, FileId, HEADER_BYTES, Header, PREFIX_BYTES, Prefix, Record},
};

const READ_BYTES: usize = 256 << 10;

/// Holds one record in memory at a time.
pub struct Reader {
    file: io::Take<File>,
    id: FileId,
    buffer: BytesMut,
    /// Where the buffer starts in the file.
    offset: u64,
    /// How much of the buffer the last entry took.
    returned: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    Record(Record<'a>),
    Damage(Damage),
}

/// A part of the file that is not a record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Damage {
    pub bytes: Range<u64>,
    /// The file ends inside the record, as it does when a proxy is killed during a write.
    pub is_torn: bool,
}

/// What the buffer starts with.
enum Next {
    Record { length: usize },
    Incomplete,
    Invalid,
}

impl Reader {
    /// Reads the first `length` bytes only, so that a growing file reads the same twice.
    pub fn open(path: &Path, length: u64) -> io::Result<Self> {
        let file = File::open(path)?.take(length);
        let mut reader =
            Self { file, id: FileId::default(), buffer: BytesMut::new(), offset: 0, returned: 0 };
        reader.fill(HEADER_BYTES)?;
        reader.id = match Header::decode(&reader.buffer) {
            Some(Header { version: FORMAT_VERSION, id, .. }) => {
                reader.advance(HEADER_BYTES);
                id
            }
            Some(Header { version, .. }) => {
                return Err(io::Error::other(format!(
                    "its format version is {version}, and this release reads version \
                     {FORMAT_VERSION}; use a newer respguard"
                )));
            }
            None => id_in_name(path).ok_or_else(|| io::Error::other("it is not an undo file"))?,
        };
        Ok(reader)
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry<'_>>> {
        let returned = std::mem::take(&mut self.returned);
        self.advance(returned);
        if !self.fill(1)? {
            return Ok(None);
        }
        let start = self.offset;
        let next = self.inspect()?;
        if let Next::Record { length } = next {
            self.returned = length;
            let damage = Damage { bytes: start..start + length as u64, is_torn: false };
            let record = Record::decode(&self.buffer[PREFIX_BYTES..length]);
            return Ok(Some(record.map_or(Entry::Damage(damage), Entry::Record)));
        }
        let has_more = self.skip_to_next_record()?;
        let is_torn = matches!(next, Next::Incomplete) && !has_more;
        Ok(Some(Entry::Damage(Damage { bytes: start..self.offset, is_torn })))
    }

    fn inspect(&mut self) -> io::Result<Next> {
        if !self.fill(PREFIX_BYTES)? {
            return Ok(Next::Incomplete);
        }
        let Some(prefix) = Prefix::decode(&self.buffer).filter(|prefix| prefix.id == self.id)
        else {
            return Ok(Next::Invalid);
        };
        let length = PREFIX_BYTES + prefix.body_bytes;
        Ok(if !self.fill(length)? {
            Next::Incomplete
        } else if crc32fast::hash(&self.buffer[PREFIX_BYTES..length]) == prefix.checksum {
            Next::Record { length }
        } else {
            Next::Invalid
        })
    }

    /// Returns false if the file ends first.
    fn skip_to_next_record(&mut self) -> io::Result<bool> {
        self.advance(1);
        while self.fill(PREFIX_BYTES)? {
            match memchr::memmem::find(&self.buffer, &self.id) {
                // The id also stands in the header, where no length follows it.
                Some(0) if Prefix::decode(&self.buffer).is_none() => self.advance(1),
                Some(0) => return Ok(true),
                Some(at) => self.advance(at),
                None => self.advance(self.buffer.len() - self.id.len()),
            }
        }
        self.advance(self.buffer.len());
        Ok(false)
    }

    /// Reads until the buffer holds `wanted` bytes. Returns false if the file ends first.
    fn fill(&mut self, wanted: usize) -> io::Result<bool> {
        while self.buffer.len() < wanted {
            let filled = self.buffer.len();
            self.buffer.resize(filled + READ_BYTES, 0);
            let read = self.file.read(&mut self.buffer[filled..])?;
            self.buffer.truncate(filled + read);
            if read == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn advance(&mut self, bytes: usize) {
        self.buffer.advance(bytes);
        self.offset += bytes as u64;
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Range { start, end } = self.bytes;
        match self.is_torn {
            true => write!(f, "the last record, at byte {start}, is torn"),
            false => write!(f, "{} bytes from byte {start} are damaged", end - start),
        }
    }
}
