//! Reads from a hash's DUMP when its last field expires.
//!
//! The server answers OK to the RESTORE of a hash whose fields have all expired. It creates no key,
//! and with REPLACE it deletes the one that was there.

/// The first byte of a DUMP, for each form of a hash with expiring fields.
const VALKEY_TABLE: u8 = 22;
const REDIS_TABLE: u8 = 24;
const REDIS_LISTPACK: u8 = 25;

/// In Unix milliseconds. `None` for other values, and for a hash with a field that stays.
pub fn last_field_expiry(dump: &[u8]) -> Option<i64> {
    let mut dump = Cursor(dump);
    let expiries: Option<Vec<i64>> = match dump.byte()? {
        VALKEY_TABLE => {
            let field = |dump: &mut Cursor| {
                dump.string().and_then(|_| dump.string()).and_then(|_| dump.signed(8))
            };
            (0..dump.length()?).map(|_| field(&mut dump)).collect()
        }
        REDIS_TABLE => {
            let earliest = dump.signed(8)?;
            let field = |dump: &mut Cursor| {
                let offset = dump.length()?.checked_sub(1)?;
                dump.string().and_then(|_| dump.string())?;
                earliest.checked_add_unsigned(offset)
            };
            (0..dump.length()?).map(|_| field(&mut dump)).collect()
        }
        REDIS_LISTPACK => listpack_expiries(&dump.take(8).and_then(|_| dump.string())?),
        _ => None,
    };
    expiries.filter(|all| all.iter().all(|&at| at > 0))?.into_iter().max()
}

/// The listpack holds a name, a value and an expiry for each field.
fn listpack_expiries(listpack: &[u8]) -> Option<Vec<i64>> {
    const HEADER_BYTES: usize = 6;
    const END: u8 = 0xff;
    let (mut entries, mut expiries) = (Cursor(listpack.get(HEADER_BYTES..)?), Vec::new());
    while *entries.0.first()? != END {
        entries.listpack_entry().and_then(|_| entries.listpack_entry())?;
        expiries.push(entries.listpack_entry()?);
    }
    Some(expiries)
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A little-endian number. Only one of 8 bytes can be negative.
    fn signed(&mut self, bytes: u64) -> Option<i64> {
        Some(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | i64::from(byte)))
    }

    fn length(&mut self) -> Option<u64> {
        let (start, bytes) = match self.byte()? {
            byte @ 0..0x80 => (byte & 0x3f, byte >> 6),
            0x80 => (0, 4),
            0x81 => (0, 8),
            _ => return None,
        };
        let rest = self.take(bytes.into())?.iter();
        Some(rest.fold(start.into(), |number, &byte| number << 8 | u64::from(byte)))
    }

    /// A string that is stored as a number gives that number's bytes.
    fn string(&mut self) -> Option<Vec<u8>> {
        match *self.0.first()? {
            number @ 0xc0..=0xc2 => self.take(1 + (1 << (number & 3))).map(Vec::from),
            0xc3 => {
                let (_, compressed, _) = (self.byte()?, self.length()?, self.length()?);
                Cursor(self.take(compressed)?).decompress_lzf()
            }
            _ => self.length().and_then(|length| self.take(length)).map(Vec::from),
        }
    }

    fn decompress_lzf(mut self) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        while let Some(control) = self.byte() {
            let length = match usize::from(control >> 5) {
                0 => {
                    out.extend_from_slice(self.take(u64::from(control) + 1)?);
                    continue;
                }
                7 => 9 + usize::from(self.byte()?),
                short => 2 + short,
            };
            let distance = (usize::from(control & 0x1f) << 8) + usize::from(self.byte()?) + 1;
            let start = out.len().checked_sub(distance)?;
            (start..start + length).for_each(|at| out.push(out[at]));
        }
        Some(out)
    }

    /// Gives 0 for anything but a number of 8 bytes, which a Unix time in milliseconds takes.
    fn listpack_entry(&mut self) -> Option<i64> {
        let (before, first) = (self.0.len(), self.byte()?);
        let skipped = match first {
            0..0x80 | 0xf4 => 0,
            0x80..0xc0 => u64::from(first & 0x3f),
            0xc0..0xe0 => 1,
            0xe0..0xf0 => u64::from(first & 0x0f) << 8 | u64::from(self.byte()?),
            0xf0 => self.signed(4)?.unsigned_abs(),
            0xf1..=0xf3 => u64::from(first - 0xef),
            _ => return None,
        };
        self.take(skipped)?;
        let number = if first == 0xf4 { self.signed(8)? } else { 0 };
        // The entry ends with its own length, which takes another byte from each of these on.
        let length = before - self.0.len();
        let steps = [128, 16_383, 2_097_151, 268_435_455].iter().filter(|&&from| length >= from);
        self.take(1 + steps.count() as u64).map(|_| number)
    }
}
