//! Events in the order of their times, and of their making where the times are equal.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use slab::Slab;

pub struct Agenda<E> {
    /// The time in microseconds, a serial number, and the event's position.
    due: BinaryHeap<Reverse<(u64, u32, u32)>>,
    events: Slab<E>,
    made: u32,
}

impl<E> Agenda<E> {
    pub fn new() -> Self {
        Self { due: BinaryHeap::new(), events: Slab::new(), made: 0 }
    }

    pub fn add(&mut self, at: Duration, event: E) {
        self.made += 1;
        self.due.push(Reverse((
            at.as_micros() as u64,
            self.made,
            self.events.insert(event) as u32,
        )));
    }

    pub fn take_next(&mut self) -> Option<(Duration, E)> {
        let Reverse((micros, _, position)) = self.due.pop()?;
        Some((Duration::from_micros(micros), self.events.remove(position as usize)))
    }
}
