//! Judges the Lua scripts that real libraries ship. `tools/corpus.sh` installs them and runs this.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use respguard::guard::{Policy, ScriptSource, Scripts};
use respguard::lua::{Analysis, KeySource, LoopKind, Word, analyse};

/// A library, the file or folder that holds its scripts, and how many the pinned version has.
const LIBRARIES: &[(&str, &str, usize)] = &[
    ("BullMQ", "npm/node_modules/bullmq/dist/cjs/scripts", 64),
    ("Bull", "npm/node_modules/bull/lib/scripts", 26),
    ("redlock 4", "npm/node_modules/redlock/redlock.js", 3),
    ("redlock 5", "npm/node_modules/redlock-5/dist/cjs/index.js", 3),
    ("redis-py", "pip/redis/lock.py", 3),
    ("Celery", "pip/celery/backends/redis.py", 3),
    ("kombu", "pip/kombu/transport/redis.py", 2),
];

#[test]
fn real_scripts_are_read_in_full_and_rarely_flagged() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/corpus");
    let mut times = Vec::new();
    let (mut flagged, policy) = (0, Policy::default());
    for (library, path, expected) in LIBRARIES {
        let scripts = scripts_under(&corpus.join(path));
        assert_eq!(scripts.len(), *expected, "scripts of {library}");
        for (file, script) in scripts {
            let file = file.display();
            let start = Instant::now();
            let analysis = analyse(script.as_bytes(), &mut || false);
            times.push(start.elapsed());

            assert_eq!(analysis.unchecked, None, "{file}");
            assert!(!analysis.calls.is_empty(), "no call found in {file}");
            assert!(
                !commands(&analysis).any(|name| name.starts_with(b"FLUSH")),
                "{file} would be blocked"
            );
            for found in &analysis.key_uses {
                let is_bulk = match &found.keys {
                    KeySource::Matching(_) => true,
                    // `mass-delete` takes this one for a queue's own clean-up.
                    KeySource::ScanPage { .. } => !file.to_string().ends_with("removeJobs-8.js"),
                    KeySource::Argument { word, .. } => *word == Word::AnyArgv,
                    KeySource::SortPattern(_) | KeySource::Other => false,
                };
                assert!(!is_bulk, "{file} would be a mass deletion: {found:?}");
            }
            let source = ScriptSource::Text(script.as_bytes());
            if policy.may_refuse(&Scripts::default().resolve(&source, || start)) {
                // Its caller names a command, which could be FLUSHALL.
                assert!(analysis.calls.iter().any(|call| call.name.is_given()), "{file}");
                println!("must be read before it runs: {file}");
            }
            if is_flagged(&analysis) {
                println!("flagged: {file}: {:?}", analysis.loops);
                flagged += 1;
            }
        }
    }
    times.sort();
    let total = times.len();
    println!(
        "{total} scripts, {flagged} flagged; median {:?}, longest {:?}",
        times[total / 2],
        times[total - 1]
    );
    assert!(flagged * 100 <= total * 2, "{flagged} of {total} scripts are flagged");
}

fn is_flagged(analysis: &Analysis) -> bool {
    analysis.loops.iter().any(|found| found.kind != LoopKind::WholeCollection)
        || commands(analysis).any(|name| name == b"KEYS")
}

fn commands(analysis: &Analysis) -> impl Iterator<Item = Vec<u8>> {
    analysis.calls.iter().filter_map(|call| match &call.name {
        Word::Literal(name) => Some(name.to_ascii_uppercase()),
        _ => None,
    })
}

/// The Lua in JavaScript's template strings and Python's triple quotes, each with its file.
fn scripts_under(path: &Path) -> BTreeSet<(PathBuf, String)> {
    assert!(path.exists(), "{} is missing: run tools/corpus.sh", path.display());
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| scripts_under(&entry.unwrap().path()))
            .collect();
    }
    let quote = match path.extension().and_then(|extension| extension.to_str()) {
        Some("js") => "`",
        Some("py") => "\"\"\"",
        _ => return BTreeSet::new(),
    };
    let text = fs::read_to_string(path).unwrap();
    let opening = format!("= {quote}");
    let strings = text.split(&opening).skip(1).filter_map(|rest| Some(rest.split_once(quote)?.0));
    strings
        .filter(|script| script.contains("redis.call"))
        .map(|script| (path.to_owned(), script.to_owned()))
        .collect()
}
