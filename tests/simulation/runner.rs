//! Runs seeds on every core, and reports those that fail.

use std::{
    cell::RefCell,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use parking_lot::Mutex;

use crate::{
    trace::Trace,
    world::{self, Tally},
};

/// The run stops once this many seeds have failed.
const MOST_FAILURES: usize = 20;

const SHORT_TRACE: usize = 40;

/// Returns the sum of the runs' tallies.
pub fn run_seeds(seeds: Range<u64>) -> Tally {
    if seeds.end == seeds.start + 1 {
        println!("{}", trace_of(seeds.start).join("\n"));
    }
    let (next, start) = (AtomicU64::new(seeds.start), Instant::now());
    let (total, failures) = (Mutex::new(Tally::default()), Mutex::new(Vec::new()));
    let work = || {
        while failures.lock().len() < MOST_FAILURES
            && let seed = next.fetch_add(1, Relaxed)
            && seed < seeds.end
        {
            match run(seed, Trace::default()) {
                Ok(tally) => {
                    let mut total = total.lock();
                    total
                        .iter_mut()
                        .zip(tally)
                        .for_each(|(sum, (what, n))| *sum = (what, sum.1 + n));
                }
                Err(message) => failures.lock().push((seed, message)),
            }
        }
    };
    let cores = thread::available_parallelism().unwrap().get();
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    report(failures.into_inner());
    println!("seeds {seeds:?} passed in {:.1?}", start.elapsed());
    total.into_inner()
}

/// A failed check panics, in the core too. Its message is returned instead of being printed.
fn run(seed: u64, trace: Trace) -> Result<Tally, String> {
    thread_local!(static FAILURE: RefCell<Option<String>> = const { RefCell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            FAILURE.with_borrow_mut(|failure| match (failure, info.location()) {
                (Some(text), Some(at)) => {
                    *text = format!("{} ({at})", info.payload_as_str().unwrap_or(""))
                }
                _ => usual(info),
            })
        }));
    });
    FAILURE.set(Some(String::new()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| world::run(seed, trace)));
    let failure = FAILURE.take().unwrap();
    outcome.map_err(|_| failure)
}

fn trace_of(seed: u64) -> Vec<String> {
    let trace = Trace::kept();
    _ = run(seed, trace.clone());
    trace.lines()
}

fn report(mut failures: Vec<(u64, String)>) {
    failures.sort();
    let Some(&(first, _)) = failures.first() else { return };
    let trace = trace_of(first);
    let end = trace[trace.len().saturating_sub(SHORT_TRACE).max(1)..].join("\n");
    let list = Vec::from_iter(failures.iter().map(|(seed, text)| format!("seed {seed}: {text}")));
    panic!(
        "{}\n\nThe scenario of seed {first}, and the end of its trace:\n{}\n{end}\n\n\
        For all of it: make simulate SEEDS=1 FIRST_SEED={first}",
        list.join("\n"),
        trace[0],
    );
}
