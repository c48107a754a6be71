use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, SystemTime},
};

use tempfile::TempDir;

use super::{
    format::{HEADER_BYTES, Header},
    store::MAX_QUEUED,
    *,
};
use crate::config::UndoConfig;

const HOUR: Duration = Duration::from_secs(3600);

fn config(folder: &TempDir) -> UndoConfig {
    let path = folder.path().join("undo");
    let (keys, changes) = Default::default();
    UndoConfig { path, keys, changes, keep: HOUR, max_size: 1 << 30, max_key: 8 << 20 }
}

fn batch(key: &str, payload: &[u8]) -> Vec<u8> {
    let mut batch = Vec::new();
    Record { key: key.as_bytes(), payload, ..Record::default() }.encode(&mut batch);
    batch
}

fn save(store: &Store, key: &str, payload: &[u8]) -> io::Result<()> {
    append(store, batch(key, payload))
}

fn append(store: &Store, batch: Vec<u8>) -> io::Result<()> {
    let (done, result) = mpsc::channel();
    store.append(batch, move |result| done.send(result).unwrap());
    result.recv().unwrap()
}

/// Each record's key, and `torn` or `damaged` for what is not a record.
fn read_file(path: &Path) -> Vec<String> {
    let (mut reader, mut entries) = (Reader::open(path, u64::MAX).unwrap(), Vec::new());
    while let Some(entry) = reader.next_entry().unwrap() {
        entries.push(match entry {
            Entry::Record(Record { kind: Kind::Outage, time, until, .. }) => {
                format!("outage {time}..{until}")
            }
            Entry::Record(record) => record.key.escape_ascii().to_string(),
            Entry::Damage(Damage { is_torn: true, .. }) => "torn".into(),
            Entry::Damage(_) => "damaged".into(),
        });
    }
    entries
}

fn read_folder(config: &UndoConfig) -> Vec<String> {
    files_in(&config.path).unwrap().iter().flat_map(|path| read_file(path)).collect()
}

/// A closed file with the keys `a`, `b` and `c`, whose records are of one length.
fn three_records(folder: &TempDir, payload: &[u8]) -> (PathBuf, Vec<u8>) {
    let store = Store::open(&config(folder)).unwrap();
    ["a", "b", "c"].iter().for_each(|key| save(&store, key, payload).unwrap());
    let path = files_in(&config(folder).path).unwrap().remove(0);
    (path.clone(), fs::read(path).unwrap())
}

fn age_files(config: &UndoConfig, age: Duration) {
    for path in files_in(&config.path).unwrap() {
        File::open(path).unwrap().set_modified(SystemTime::now() - age).unwrap();
    }
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_file_of_format_version_1_stays_readable() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/undo-v1.undo");
    let mut reader = Reader::open(&path, u64::MAX).unwrap();
    let first = Record {
        time: 1_790_000_000_000,
        endpoint: b"sessions",
        db: 3,
        key: b"session:\xff\x00",
        payload: b"\x00\x05hello\x09\x00\xb3\x80\x8e\xba\x31\xb2\x43\xbb",
        expires_at: Some(4_102_444_800_000),
        command: b"UNLINK",
        user: b"app",
        name: b"web-1",
        address: b"10.0.0.7:50412",
        service: b"web",
        ..Record::default()
    };
    let Record { payload, time, .. } = first;
    let second =
        Record { time, key: b"config:site", payload, command: b"DEL", ..Record::default() };
    assert_eq!(reader.next_entry().unwrap(), Some(Entry::Record(first)));
    assert_eq!(reader.next_entry().unwrap(), Some(Entry::Record(second)));
    assert_eq!(reader.next_entry().unwrap(), None);

    let mut written = Vec::new();
    [first, second].iter().for_each(|record| record.encode(&mut written));
    format::stamp(&mut written, *b"fixture1").unwrap();
    let header = Header { version: FORMAT_VERSION, id: *b"fixture1", keep: 24 * HOUR };
    assert_eq!([header.encode(), written].concat(), fs::read(path).unwrap());
}

#[test]
fn a_later_format_version_is_named() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("later.undo");
    fs::write(&path, Header { version: 2, id: [0; 8], keep: HOUR }.encode()).unwrap();
    let error = Reader::open(&path, u64::MAX).err().unwrap();
    assert!(error.to_string().contains("format version is 2"), "{error}");
}

#[test]
fn only_the_owner_can_open_the_folder_and_its_files() {
    let folder = TempDir::new().unwrap();
    let (file, _) = three_records(&folder, b"value");
    let config = config(&folder);
    assert_eq!((mode(&config.path), mode(&file)), (0o700, 0o600));

    fs::set_permissions(&config.path, Permissions::from_mode(0o755)).unwrap();
    Store::open(&config).unwrap();
    assert_eq!(mode(&config.path), 0o700);

    fs::set_permissions(&config.path, Permissions::from_mode(0o755)).unwrap();
    fs::write(config.path.join("notes.txt"), "").unwrap();
    assert!(Store::open(&config).err().unwrap().to_string().contains("mode 0700"));
    assert_eq!(mode(&config.path), 0o755);
}

#[test]
fn any_damaged_byte_costs_one_record_at_most() {
    let folder = TempDir::new().unwrap();
    let (path, whole) = three_records(&folder, b"value");
    for at in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x40;
        fs::write(&path, bytes).unwrap();
        let mut expected = vec!["a", "b", "c"];
        match at.checked_sub(HEADER_BYTES) {
            Some(at) => expected[at / batch("a", b"value").len()] = "damaged",
            None => expected.insert(0, "damaged"),
        }
        assert_eq!(read_file(&path), expected, "byte {at}");
    }
}

#[test]
fn a_file_that_is_cut_short_keeps_its_whole_records() {
    let folder = TempDir::new().unwrap();
    let (path, whole) = three_records(&folder, b"value");
    for missing in 1..batch("c", b"value").len() {
        fs::write(&path, &whole[..whole.len() - missing]).unwrap();
        assert_eq!(read_file(&path), ["a", "b", "torn"]);
    }
}

#[test]
fn a_value_that_holds_records_is_not_read_as_records_after_damage() {
    let (_, mut value) = three_records(&TempDir::new().unwrap(), b"inner");
    value.resize(600_000, 0);
    let folder = TempDir::new().unwrap();
    let (path, mut bytes) = three_records(&folder, &value);
    bytes[HEADER_BYTES] ^= 1;
    fs::write(&path, bytes).unwrap();
    assert_eq!(read_file(&path), ["damaged", "b", "c"]);
}

#[test]
fn two_stores_with_many_writers_share_a_folder() {
    let folder = TempDir::new().unwrap();
    let config = UndoConfig { max_size: 1 << 20, ..config(&folder) };
    let stores = [Store::open(&config).unwrap(), Store::open(&config).unwrap()];
    thread::scope(|scope| {
        for writer in 0..8 {
            let store = &stores[writer % 2];
            let keys = (writer * 100..).take(100);
            scope.spawn(|| keys.for_each(|n| save(store, &format!("{n:03}"), &[7; 200]).unwrap()));
        }
    });
    let mut keys = read_folder(&config);
    keys.sort();
    assert_eq!(keys, (0..800).map(|n| format!("{n:03}")).collect::<Vec<_>>());
}

#[test]
fn a_full_folder_refuses_new_copies_until_old_ones_expire() {
    let folder = TempDir::new().unwrap();
    let config = UndoConfig { max_size: 10_000, ..config(&folder) };
    let store = Store::open(&config).unwrap();
    let saved = (0..20).take_while(|_| save(&store, "old", &[0; 900]).is_ok()).count();
    let error = save(&store, "refused", &[0; 900]).unwrap_err();
    assert!(error.to_string().contains("max_size of 10000b"), "{error}");
    assert_eq!((saved, read_folder(&config)), (9, vec!["old".to_owned(); 9]));
    assert_eq!(store.folder_bytes(), 9 * (HEADER_BYTES + batch("old", &[0; 900]).len()) as u64);
    drop(store);

    age_files(&config, 2 * HOUR);
    save(&Store::open(&config).unwrap(), "new", &[0; 900]).unwrap();
    assert_eq!(read_folder(&config), ["new"]);
}

#[test]
fn a_file_stays_while_it_is_open_or_within_its_own_writers_keep() {
    let folder = TempDir::new().unwrap();
    let config = config(&folder);
    save(&Store::open(&UndoConfig { keep: 9 * HOUR, ..config.clone() }).unwrap(), "long", b"")
        .unwrap();
    save(&Store::open(&config).unwrap(), "closed", b"").unwrap();
    let open = Store::open(&config).unwrap();
    save(&open, "open", b"").unwrap();
    age_files(&config, 2 * HOUR);
    Store::open(&config).unwrap();
    assert_eq!(read_folder(&config), ["long", "open"]);
}

#[test]
fn a_removed_folder_is_made_again_and_a_failure_is_reported() {
    let folder = TempDir::new().unwrap();
    let config = config(&folder);
    let store = Store::open(&config).unwrap();
    fs::remove_dir_all(&config.path).unwrap();
    fs::write(&config.path, "a file is in the way").unwrap();
    assert!(save(&store, "refused", b"").is_err());
    fs::remove_file(&config.path).unwrap();
    save(&store, "saved", b"").unwrap();
    assert_eq!(read_folder(&config), ["saved"]);
}

#[test]
fn a_full_queue_fails_at_once_and_a_batch_that_does_not_fit_fails_alone() {
    let folder = TempDir::new().unwrap();
    let config = UndoConfig { max_size: 1 << 20, ..config(&folder) };
    let store = Store::open(&config).unwrap();
    let ((stalled, is_stalled), (resume, may_resume)) = (mpsc::channel(), mpsc::channel());
    store.append(batch("first", b""), move |_| {
        stalled.send(()).unwrap();
        may_resume.recv().unwrap()
    });
    is_stalled.recv().unwrap();

    let (done, results) = mpsc::channel();
    for (key, size) in [("large", MAX_QUEUED - 2000), ("small", 10), ("over", 2000)] {
        let done = done.clone();
        store.append(batch(key, &vec![0; size]), move |r| done.send((key, r.is_ok())).unwrap());
    }
    assert_eq!(results.try_iter().collect::<Vec<_>>(), [("over", false)]);
    resume.send(()).unwrap();
    store.close();
    assert_eq!(results.try_iter().collect::<Vec<_>>(), [("large", false), ("small", true)]);
    assert!(save(&store, "late", b"").is_err());
    assert_eq!(read_folder(&config), ["first", "small"]);
}

fn gap(key: &str, time: i64, cause_bytes: usize) -> Vec<u8> {
    let (mut batch, payload) = (Vec::new(), &vec![b'x'; cause_bytes]);
    let (kind, until) = (Kind::KeyGap, time / 10 * 10 + 10);
    Record { kind, time, until, key: key.as_bytes(), payload, ..Record::default() }
        .encode(&mut batch);
    batch
}

#[test]
fn a_full_folder_takes_some_gaps_and_then_one_outage_for_each_period() {
    let folder = TempDir::new().unwrap();
    let config = UndoConfig { max_size: 1024, ..config(&folder) };
    let store = Store::open(&config).unwrap();
    assert!(save(&store, "copy", &[0; 2000]).is_err());
    append(&store, gap("fits", 1, 60_000)).unwrap();
    for time in [12, 13, 19, 25] {
        assert!(append(&store, gap("over", time, 60_000)).is_err());
    }
    store.close();
    assert_eq!(read_folder(&config), ["fits", "outage 12..20", "outage 25..30"]);
}

#[test]
fn gaps_that_a_broken_disk_lost_are_recorded_once_it_works() {
    let folder = TempDir::new().unwrap();
    let config = config(&folder);
    let store = Store::open(&config).unwrap();
    fs::remove_dir_all(&config.path).unwrap();
    fs::write(&config.path, "a file is in the way").unwrap();
    [5, 47].into_iter().for_each(|time| assert!(append(&store, gap("lost", time, 1)).is_err()));
    fs::remove_file(&config.path).unwrap();
    store.close();
    assert_eq!(read_folder(&config), ["outage 5..50"]);
}
