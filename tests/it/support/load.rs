use std::{
    io::ErrorKind,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{Wire, counts_up_to};

const CLIENTS: usize = 6;

/// Clients that check every reply, and connect again when they are cut off.
pub struct Load {
    stop: Arc<AtomicBool>,
    clients: Vec<(Arc<AtomicU64>, JoinHandle<Outcome>)>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// How often `INCR total` was answered.
    pub increments: u64,
    /// Connections that closed, or that were told that there is no server.
    pub breaks: u64,
    /// Connections that found nobody listening.
    pub refusals: u64,
}

impl Load {
    pub fn start(address: &str) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let client = |id| {
            let rounds = Arc::new(AtomicU64::new(0));
            let (address, stop, counter) = (address.to_owned(), stop.clone(), rounds.clone());
            (rounds, thread::spawn(move || work(id, &address, &stop, &counter)))
        };
        let load = Self { clients: (0..CLIENTS).map(client).collect(), stop };
        load.goes_on();
        load
    }

    /// Waits until every client has done some more work.
    #[track_caller]
    pub fn goes_on(&self) {
        let goals: Vec<_> =
            self.clients.iter().map(|(rounds, _)| rounds.load(Relaxed) + 20).collect();
        for ((rounds, thread), goal) in self.clients.iter().zip(goals) {
            counts_up_to(goal, "every client is served", || {
                assert!(!thread.is_finished(), "a client got a wrong reply");
                rounds.load(Relaxed)
            });
        }
    }

    pub fn finish(mut self) -> Outcome {
        self.stop.store(true, Relaxed);
        let outcomes = self.clients.drain(..).map(|(_, thread)| thread.join().unwrap());
        outcomes.fold(Outcome::default(), |sum, one| Outcome {
            increments: sum.increments + one.increments,
            breaks: sum.breaks + one.breaks,
            refusals: sum.refusals + one.refusals,
        })
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

fn work(id: usize, address: &str, stop: &AtomicBool, rounds: &AtomicU64) -> Outcome {
    let (mut outcome, mut connection) = (Outcome::default(), None);
    while !stop.load(Relaxed) {
        thread::sleep(Duration::from_millis(1));
        let mut wire = match connection.take().map_or_else(|| Wire::try_connect(address), Ok) {
            Ok(wire) => wire,
            Err(error) => {
                outcome.refusals += u64::from(error.kind() == ErrorKind::ConnectionRefused);
                continue;
            }
        };
        if round(&mut wire, id, rounds.load(Relaxed), &mut outcome).is_some() {
            rounds.fetch_add(1, Relaxed);
            connection = Some(wire);
        } else {
            outcome.breaks += 1;
        }
    }
    outcome
}

/// The value is unlike any other, so a reply that is stale or another client's shows.
fn round(wire: &mut Wire, id: usize, serial: u64, outcome: &mut Outcome) -> Option<()> {
    let mut call = |line: &str| {
        wire.try_call(line).filter(|reply| !reply.starts_with("-ERR respguard[upstream]"))
    };
    let value = format!("{id}-{serial}");
    assert_eq!(call(&format!("SET own:{id} {value}"))?, "+OK¶");
    assert_eq!(call(&format!("GET own:{id}"))?, format!("${}¶{value}¶", value.len()));
    assert!(call("INCR total")?.starts_with(':'));
    outcome.increments += 1;
    Some(())
}
