//! The order in which KEYS walks get to run.

use std::sync::Arc;

use parking_lot::Mutex;

/// The clients of an endpoint that have a walk, in the order in which they came. The first few run.
#[derive(Default)]
pub struct WalkQueue(Mutex<Vec<u64>>);

/// A place in the queue, until it is dropped.
pub struct Place {
    queue: Arc<WalkQueue>,
    client: u64,
}

impl WalkQueue {
    pub fn join(self: &Arc<Self>, client: u64) -> Place {
        self.0.lock().push(client);
        Place { queue: self.clone(), client }
    }
}

impl Place {
    pub fn is_among_first(&self, count: usize) -> bool {
        self.queue.0.lock().iter().take(count).any(|&client| client == self.client)
    }

    pub fn queue_length(&self) -> usize {
        self.queue.0.lock().len()
    }

    pub fn give_up(&self) {
        self.queue.0.lock().retain(|&client| client != self.client);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.give_up();
    }
}
