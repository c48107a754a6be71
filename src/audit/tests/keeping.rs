//! Compression, retention, and the chain of seals across files and runs.

use super::{super::rotation::RotatedFile, *};
use crate::report::{Verification, Verifier, sort_oldest_first};

#[test]
fn rotated_files_are_compressed_and_the_chain_goes_on_from_one() {
    let (folder, config) = scratch();
    let config = AuditConfig { max_size: 50_000, ..config };
    let audit = Audit::open(&config).unwrap();
    let started = audit.oldest_record().unwrap();
    pings(&mut audit.producer(), 2_000);
    wait_until(|| {
        let rotated: Vec<_> = RotatedFile::all(&config.path).collect();
        rotated.len() > 4
            && rotated.iter().all(|file| file.is_compressed && file.metadata.len() < 12_000)
    });
    drop(audit);
    assert_eq!(oldest_record(&config), Some(started));
    assert_eq!(verify(&folder).logs[0].verified_records, 2_002);

    fs::remove_file(&config.path).unwrap();
    write_log(&config, |producer, _| pings(producer, 1));
    let verification = verify(&folder);
    assert_eq!((verification.intact, verification.logs.len()), (true, 1), "{verification:?}");
}

#[test]
fn the_oldest_files_go_first_by_size_or_by_age() {
    let (_folder, mut config) = scratch();
    for days in 1..=5 {
        let file =
            fs::File::create(config.path.with_added_extension(format!("{days}.gz"))).unwrap();
        file.set_len(1000).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_hours(24 * days - 1)).unwrap();
    }
    let unrelated = config.path.with_added_extension("20270102");
    fs::write(&unrelated, "").unwrap();
    let path = config.path.clone();
    let kept = || RotatedFile::all(&path).count();

    config.max_total = Some(4500);
    rotation::prune(&config).unwrap();
    assert_eq!(kept(), 4);
    config.max_age = Some(Duration::from_hours(48));
    let _audit = Audit::open(&config).unwrap();
    wait_until(|| kept() == 2);
    assert!(unrelated.exists());
}

#[test]
fn two_proxies_that_share_a_file_each_have_a_chain() {
    let (folder, config) = scratch();
    let both = [Audit::open(&config).unwrap(), Audit::open(&config).unwrap()];
    (0..20).for_each(|turn| pings(&mut both[turn % 2].producer(), 50));
    drop(both);
    let verification = verify(&folder);
    assert!(verification.intact, "{verification:?}");
    assert_eq!(
        verification.logs.iter().map(|log| log.verified_records).collect::<Vec<_>>(),
        [502, 502]
    );
}

#[test]
fn a_log_that_is_cut_at_any_byte_reads_as_a_crash() {
    let (folder, config) = scratch();
    write_log(&config, |producer, _| pings(producer, 400));
    let (whole, mut random) = (fs::read(&config.path).unwrap(), fastrand::Rng::with_seed(9));
    for _ in 0..20 {
        fs::write(&config.path, &whole[..random.usize(1000..whole.len() - 500)]).unwrap();
        for restarts in [false, true] {
            if restarts {
                write_log(&config, |producer, _| pings(producer, 1));
            }
            let verification = verify(&folder);
            assert!(verification.intact, "{verification:?}");
            assert!(verification.logs[0].notes.iter().any(|note| note.contains("crashed")));
        }
    }
}

#[test]
fn any_change_to_any_line_is_a_problem() {
    let (folder, config) = scratch();
    write_log(&config, |producer, _| pings(producer, 300));
    let (text, mut random) =
        (fs::read_to_string(&config.path).unwrap(), fastrand::Rng::with_seed(4));
    for round in 0..120 {
        let mut lines: Vec<_> = text.lines().map(|line| line.as_bytes().to_vec()).collect();
        let sealed: Vec<_> =
            (0..lines.len() - 1).filter(|&at| lines[at].ends_with(b"}}")).collect();
        let at = if round % 3 == 0 {
            sealed[random.usize(..sealed.len())]
        } else {
            random.usize(..lines.len() - 1)
        };
        match round % 4 {
            0 => _ = lines.remove(at),
            1 => lines.swap(at, at + 1),
            2 => lines.insert(at, lines[at].clone()),
            _ => {
                let column = random.usize(..lines[at].len());
                lines[at][column] ^= 1;
            }
        }
        fs::write(&config.path, lines.join(&b'\n')).unwrap();
        assert!(!verify(&folder).intact, "round {round}, line {at}");
    }
}

fn verify(folder: &TempDir) -> Verification {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.map(|path| (path.display().to_string(), fs::File::open(path).unwrap()));
    let mut verifier = Verifier::new(Vec::new());
    for (name, file) in sort_oldest_first(files.collect()) {
        verifier.read(&name, file, |_| {}).unwrap();
    }
    verifier.finish()
}
