//! A deterministic simulation of the core: proxies, their clients and a model of the server, joined
//! in memory. One seed gives one run.
//!
//! | Module | Job |
//! |---|---|
//! | `model` | The server. `conformance` holds it against a real one |
//! | `network` | Sockets, time and the workers' event loops. `routing` scripts it by hand |
//! | `scenario`, `script` | What a seed decides: the settings and faults, and what each client says |
//! | `client`, `twin` | A client, and the direct conversation that its replies must equal |
//! | `world` | One run, and the checks on what the server saw |
//!
//! TEST_SEEDS says how many seeds to run, and FIRST_SEED where to start. A single seed prints its
//! whole trace: `make simulate SEEDS=1 FIRST_SEED=42`.

mod client;
mod conditions;
mod conformance;
mod model;
mod network;
mod routing;
mod runner;
mod scenario;
mod script;
#[path = "../it/support/mod.rs"]
pub mod support;
mod trace;
mod twin;
mod world;

use trace::Trace;

const USUAL_SEEDS: u64 = 2500;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[test]
fn no_seed_breaks_a_promise() {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, count) = (number("FIRST_SEED", 0), number("TEST_SEEDS", USUAL_SEEDS));
    let tally = runner::run_seeds(first..first + count);
    for (what, times) in tally {
        println!("{times:>12} {what}");
        assert!(times > 0 || count < USUAL_SEEDS, "the runs no longer have any {what}");
    }
}

/// Each of these once found a fault that few seeds reach. A change to the scenarios makes them ordinary.
#[test]
fn seeds_that_have_found_rare_faults_pass() {
    let early = [26_009, 26_802, 89_131, 123_171, 128_458, 176_031, 238_275, 401_457, 410_747];
    let late = [1_032_974, 1_474_928, 1_866_558, 2_180_745, 2_765_688, 3_414_012, 3_829_530];
    for seed in early.into_iter().chain(late) {
        world::run(seed, Trace::default());
    }
}

#[test]
fn one_seed_gives_one_trace() {
    let trace_of = |seed| {
        let trace = Trace::kept();
        world::run(seed, trace.clone());
        trace.lines()
    };
    // Another thread has other hash seeds and another state of its random numbers.
    let traces = Vec::from_iter((0..25).map(trace_of));
    for (seed, first) in (0..).zip(&traces) {
        let second = std::thread::spawn(move || trace_of(seed)).join().unwrap();
        assert_eq!(first.iter().zip(&second).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
    assert_ne!(traces[0], traces[1]);
}
