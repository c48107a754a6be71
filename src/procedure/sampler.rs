//! Chooses the commands that the traffic figures and the sampling rules see.

use fastrand::Rng;

/// Draws every command while traffic is light, and a few thousand a second when it is heavy.
#[derive(Debug, Default)]
pub struct Sampler {
    /// One command in `2^rarity` is drawn.
    rarity: u32,
    drawn_this_tick: u32,
    until_next: u32,
}

impl Sampler {
    const DRAWS_PER_RARITY: u32 = 256;

    #[inline]
    pub fn draw(&mut self, rng: &mut Rng) -> Option<u32> {
        if self.until_next > 0 {
            self.until_next -= 1;
            return None;
        }
        let weight = 1 << self.rarity;
        self.drawn_this_tick += 1;
        self.rarity += u32::from(
            self.drawn_this_tick.is_multiple_of(Self::DRAWS_PER_RARITY) && self.rarity < 20,
        );
        // Random gaps, or a client with a fixed rhythm would always show the same command.
        self.until_next = rng.u32(..(2 << self.rarity) - 1);
        Some(weight)
    }

    /// Whether the next command to be answered is drawn.
    #[inline]
    pub fn draws_next(&self) -> bool {
        self.until_next == 0
    }

    pub fn relax(&mut self) {
        self.rarity = match std::mem::take(&mut self.drawn_this_tick) {
            0 => self.rarity / 2,
            drawn if drawn < Self::DRAWS_PER_RARITY / 3 => self.rarity.saturating_sub(1),
            _ => return,
        };
        self.until_next = self.until_next.min((2 << self.rarity) - 2);
    }
}
