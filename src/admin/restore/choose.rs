//! Chooses one copy of each key, however many copies there are.
//!
//! The copies that pass the filter are listed by a hash of their key, in partitions that each fit
//! in memory. Large lists go to temporary files, which hold no names or values. The result takes
//! one bit for each record.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use foldhash::HashMap;
use indicatif::ProgressBar;
use tempfile::SpooledTempFile;

use super::{Gaps, filter::CopyFilter, sender::RecordedSender};
use crate::{
    guard::fingerprint_of,
    undo::{self, Damage, Entry, Kind, Reader, Record},
};

/// This much of the undo files makes one partition, of at most 400,000 copies.
const PARTITION_BYTES: u64 = 32 << 20;
/// Each partition may take a file descriptor.
const MAX_PARTITIONS: u64 = 200;
/// How much of all lists together stays in memory.
const SPOOL_BYTES: usize = 16 << 20;
const MAX_OTHER_ENDPOINTS: usize = 100;

/// Which of a key's copies is restored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Prefer {
    Oldest,
    Newest,
}

#[derive(Default)]
pub struct Chosen {
    pub(super) files: Vec<UndoFile>,
    pub keys: u64,
    pub keys_with_several_copies: u64,
    pub gaps: Gaps,
    /// How many records of each other endpoint matched the rest of the filter.
    pub other_endpoints: BTreeMap<String, u64>,
}

pub(super) struct UndoFile {
    pub path: PathBuf,
    /// A running proxy may append to the file, so both readings stop here.
    pub length: u64,
    /// A bit for each record.
    chosen: Vec<u64>,
}

/// Orders copies by age. Within a microsecond, the order of writing decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CopyPosition {
    micros: i64,
    file: u32,
    record: u32,
}

type KeyHash = [u8; 16];

/// What the choice needs to know of a record.
struct Candidate {
    key: KeyHash,
    position: CopyPosition,
    sender: u64,
    is_absent: bool,
}

/// A record of a higher rank is chosen whatever its age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    OwnWork,
    Absent,
    Copy,
}

struct Partitions(Vec<BufWriter<SpooledTempFile>>);

/// `paths` are undo folders or single files.
pub fn choose(
    paths: &[PathBuf],
    filter: &CopyFilter,
    prefer: Prefer,
    progress: &ProgressBar,
    mut damaged: impl FnMut(&Path, Damage),
) -> anyhow::Result<Chosen> {
    const NO_TEMPORARY_FILE: &str = "cannot use a temporary file; set TMPDIR to a folder with room";
    let mut chosen = Chosen { files: list_files(paths)?, ..Chosen::default() };
    let total_bytes = chosen.files.iter().map(|file| file.length).sum();
    progress.set_length(total_bytes);
    let mut partitions = Partitions::new(total_bytes);
    for (file, UndoFile { path, length, .. }) in (0..).zip(&chosen.files) {
        let cannot_read = || format!("cannot read {}", path.display());
        let mut reader = Reader::open(path, *length).with_context(cannot_read)?;
        let mut index = 0;
        while let Some(entry) = reader.next_entry().with_context(cannot_read)? {
            let record = match entry {
                Entry::Record(record) => record,
                Entry::Damage(damage) => {
                    damaged(path, damage);
                    continue;
                }
            };
            let micros = record.time.saturating_mul(1000).saturating_add(record.micros.into());
            let position = CopyPosition { micros, file, record: index };
            index += 1;
            let is_here =
                record.endpoint == filter.endpoint.as_bytes() || record.kind == Kind::Outage;
            if !filter.passes_apart_from_endpoint(&record) {
                continue;
            } else if is_here && record.kind.is_gap() {
                chosen.gaps.add(&record);
            } else if is_here {
                partitions.add(&Candidate::new(&record, position)).context(NO_TEMPORARY_FILE)?;
            } else if chosen.other_endpoints.len() < MAX_OTHER_ENDPOINTS {
                let name = String::from_utf8_lossy(record.endpoint).into_owned();
                *chosen.other_endpoints.entry(name).or_default() += 1;
            }
        }
        progress.inc(*length);
    }
    for partition in partitions.0 {
        chosen.choose_within(partition, prefer).context(NO_TEMPORARY_FILE)?;
    }
    Ok(chosen)
}

impl Chosen {
    fn choose_within(
        &mut self,
        partition: BufWriter<SpooledTempFile>,
        prefer: Prefer,
    ) -> io::Result<()> {
        let mut list = partition.into_inner()?;
        // What a sender overwrites in a key that it has created is its own work, and not an earlier state.
        let mut created = HashMap::<(KeyHash, u64), CopyPosition>::default();
        Candidate::read_all(&mut list, |Candidate { key, position, sender, is_absent }| {
            if is_absent && prefer == Prefer::Oldest {
                let first = created.entry((key, sender)).or_insert(position);
                *first = position.min(*first);
            }
        })?;
        // Each key's best record, with its rank and the number of its copies.
        let mut keys = HashMap::<KeyHash, (CopyPosition, Rank, u32)>::default();
        Candidate::read_all(&mut list, |Candidate { key, position, sender, is_absent }| {
            let is_own_work = created.get(&(key, sender)).is_some_and(|&first| first < position);
            let rank = match (is_own_work, is_absent) {
                (true, _) => Rank::OwnWork,
                (false, true) => Rank::Absent,
                (false, false) => Rank::Copy,
            };
            let (best, best_rank, copies) = keys.entry(key).or_insert((position, rank, 0));
            let is_preferred = (position < *best) == (prefer == Prefer::Oldest);
            if rank > *best_rank || (rank == *best_rank && is_preferred) {
                (*best, *best_rank) = (position, rank);
            }
            *copies = copies.saturating_add(u32::from(!is_absent));
        })?;
        for (position, rank, copies) in keys.into_values() {
            // Where a record of absence is chosen, a single copy is an alternative too.
            let has_several = copies > u32::from(rank == Rank::Copy);
            self.files[position.file as usize].choose(position.record as usize);
            self.keys += 1;
            self.keys_with_several_copies += u64::from(has_several);
        }
        Ok(())
    }
}

impl UndoFile {
    pub fn has_chosen(&self) -> bool {
        !self.chosen.is_empty()
    }

    pub fn is_chosen(&self, record: usize) -> bool {
        self.chosen.get(record / 64).is_some_and(|bits| bits >> (record % 64) & 1 == 1)
    }

    fn choose(&mut self, record: usize) {
        self.chosen.resize(self.chosen.len().max(record / 64 + 1), 0);
        self.chosen[record / 64] |= 1 << (record % 64);
    }
}

impl Partitions {
    fn new(total_bytes: u64) -> Self {
        let count = total_bytes.div_ceil(PARTITION_BYTES).clamp(1, MAX_PARTITIONS) as usize;
        let partition = |_| BufWriter::new(SpooledTempFile::new(SPOOL_BYTES / count));
        Self((0..count).map(partition).collect())
    }

    fn add(&mut self, candidate: &Candidate) -> io::Result<()> {
        let [first, second, ..] = candidate.key;
        let partition = usize::from(u16::from_le_bytes([first, second])) % self.0.len();
        candidate.write(&mut self.0[partition])
    }
}

impl Candidate {
    fn new(record: &Record, position: CopyPosition) -> Self {
        let sender = fingerprint_of(RecordedSender::of(record));
        Self { key: hash_key(record), position, sender, is_absent: record.kind == Kind::Absent }
    }

    fn write(&self, list: &mut impl Write) -> io::Result<()> {
        let CopyPosition { micros, file, record } = self.position;
        [
            &self.key[..],
            &micros.to_le_bytes(),
            &file.to_le_bytes(),
            &record.to_le_bytes(),
            &self.sender.to_le_bytes(),
            &[self.is_absent.into()],
        ]
        .iter()
        .try_for_each(|field| list.write_all(field))
    }

    fn read_all(list: &mut SpooledTempFile, mut visit: impl FnMut(Self)) -> io::Result<()> {
        list.rewind()?;
        let list = &mut BufReader::new(list);
        while !list.fill_buf()?.is_empty() {
            visit(Self {
                key: read_array(list)?,
                position: CopyPosition {
                    micros: i64::from_le_bytes(read_array(list)?),
                    file: u32::from_le_bytes(read_array(list)?),
                    record: u32::from_le_bytes(read_array(list)?),
                },
                sender: u64::from_le_bytes(read_array(list)?),
                is_absent: read_array(list)? == [1],
            });
        }
        Ok(())
    }
}

fn read_array<const N: usize>(list: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    list.read_exact(&mut bytes).map(|()| bytes)
}

/// A cryptographic hash, since two keys with the same hash would leave one of them unrestored.
fn hash_key(record: &Record) -> KeyHash {
    let mut hash = KeyHash::default();
    let mut hasher = blake3::Hasher::new();
    hasher.update(&record.db.to_le_bytes()).update(record.key).finalize_xof().fill(&mut hash);
    hash
}

/// Each file once, ordered by name and so by the time of its creation.
fn list_files(paths: &[PathBuf]) -> anyhow::Result<Vec<UndoFile>> {
    let mut files = BTreeMap::new();
    for path in paths {
        let cannot_read = |path: &Path| format!("cannot read {}", path.display());
        let found = if path.is_file() { Ok(vec![path.clone()]) } else { undo::files_in(path) };
        let found = found.with_context(|| cannot_read(path))?;
        ensure!(!found.is_empty(), "{} holds no undo files", path.display());
        for path in found {
            let length = fs::metadata(&path).with_context(|| cannot_read(&path))?.len();
            let identity = (path.file_name().map(ToOwned::to_owned), fs::canonicalize(&path)?);
            files.insert(identity, UndoFile { path, length, chosen: Vec::new() });
        }
    }
    Ok(files.into_values().collect())
}
