//! Bounds the work of one analysis, in steps and in the caller's time.

const BASE_STEPS: usize = 1_000_000;
const STEPS_PER_BYTE: usize = 32;
const MAX_STEPS: usize = 8_000_000;
const STEPS_PER_POLL: usize = 1024;
/// Texts passed to `loadstring` that one analysis reads. Also bounds how deep they nest.
const MAX_CHUNKS: usize = 8;

pub struct Budget<'a> {
    out_of_time: &'a mut dyn FnMut() -> bool,
    timed_out: bool,
    allowance: usize,
    spent: usize,
    next_poll: usize,
    chunks: usize,
    unchecked: Option<&'static str>,
}

impl<'a> Budget<'a> {
    pub fn new(source_len: usize, out_of_time: &'a mut dyn FnMut() -> bool) -> Self {
        let allowance = source_len.saturating_mul(STEPS_PER_BYTE).clamp(BASE_STEPS, MAX_STEPS);
        Self {
            out_of_time,
            timed_out: false,
            allowance,
            spent: 0,
            next_poll: 0,
            chunks: 0,
            unchecked: None,
        }
    }

    /// Renews the steps, so that later stages still run after one has used up its own.
    pub fn begin_stage(&mut self) {
        self.spent = 0;
        self.next_poll = 0;
    }

    /// Counts work. `None` means that the stage must stop.
    pub fn spend(&mut self, steps: usize) -> Option<()> {
        self.spent = self.spent.saturating_add(steps);
        if self.spent >= self.next_poll {
            self.next_poll = self.spent.saturating_add(STEPS_PER_POLL);
            self.poll()?;
        }
        if self.spent > self.allowance {
            self.give_up("it is too complex to analyse");
            return None;
        }
        (!self.timed_out).then_some(())
    }

    /// Asks the caller whether the time is up. `None` means that it is.
    pub fn poll(&mut self) -> Option<()> {
        if !self.timed_out && (self.out_of_time)() {
            self.timed_out = true;
            self.give_up("it takes too long to analyse");
        }
        (!self.timed_out).then_some(())
    }

    /// Counts one more text to read. `None` means that there are too many.
    pub fn spend_chunk(&mut self) -> Option<()> {
        self.chunks += 1;
        (self.chunks <= MAX_CHUNKS).then_some(())
    }

    /// Records that part of the script goes unread. The first reason is kept.
    pub fn give_up(&mut self, reason: &'static str) {
        self.unchecked.get_or_insert(reason);
    }

    pub fn unchecked(&self) -> Option<&'static str> {
        self.unchecked
    }
}
