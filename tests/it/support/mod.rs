//! Real servers, the real binary, and a client that shows every byte.

mod cluster;
mod load;
mod process;
mod proxy;
mod rights;
mod server;
#[cfg(target_os = "linux")]
mod vitals;
mod wire;

pub use cluster::{Cluster, free_ports};
pub use load::Load;
pub use process::{Process, free_port};
pub use proxy::{Proxy, respguard};
pub use rights::{Rights, needs_all_rights};
pub use server::Server;
pub use wire::{Wire, encode, payload, show};

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// How long anything may take before a test gives up. Generous, since no test measures speed.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A server, and a proxy with this configuration in front of it.
pub fn start(config: &str) -> (Server, Proxy) {
    start_with(config, &[])
}

/// Like [`start`], with the HTTP endpoint on a free port.
pub fn start_with_http(config: &str) -> (Server, Proxy) {
    let (server, proxy) = start_with(config, &["--http", "127.0.0.1:0"]);
    // The pages say that Redis is down until the first PING has been answered.
    proxy.wait_until_ready_is(" 200 ");
    (server, proxy)
}

pub fn start_with(config: &str, args: &[&str]) -> (Server, Proxy) {
    let server = Server::start(&[]);
    let proxy = Proxy::start(&server, config, args);
    (server, proxy)
}

/// The seeds of a random test: this many, unless TEST_SEEDS asks for a longer run.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("TEST_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until `count` reaches `goal`. Only a count that stands still runs out of patience.
#[track_caller]
pub fn counts_up_to(goal: u64, what: &str, mut count: impl FnMut() -> u64) {
    loop {
        let reached = count();
        if reached >= goal {
            return;
        }
        eventually(what, || count() > reached);
    }
}

/// Tells a test's threads to stop, also when the test fails.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
