//! A line of a capture of `redis-cli MONITOR`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bstr::ByteSlice;

/// A line such as `1798887159.216680 [0 10.0.0.7:51234] "del" "cart:1"`.
pub struct MonitorLine<'a> {
    pub time: SystemTime,
    pub db: u32,
    pub peer: &'a str,
    pub words: &'a [u8],
}

impl<'a> MonitorLine<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (head, words) = line.split_once_str("] \"")?;
        let words = &line[line.len() - words.len() - 1..];
        let (time, origin) = head.to_str().ok()?.trim_start_matches('+').split_once(" [")?;
        let (db, peer) = origin.split_once(' ')?;
        let (seconds, micros) = time.split_once('.').filter(|(_, micros)| micros.len() == 6)?;
        let time = Duration::from_secs(seconds.parse::<u32>().ok()?.into())
            + Duration::from_micros(micros.parse().ok()?);
        Some(Self { time: UNIX_EPOCH + time, db: db.parse().ok()?, peer, words })
    }
}
