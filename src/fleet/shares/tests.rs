//! Proxies that divide a budget in memory, compared with one proxy that has all of it.

use std::time::Duration;

use super::*;
use crate::guard::{Allowance, Budget, Rate, testing::start_of_time};

const STEP: Duration = Duration::from_millis(10);
/// Each proxy has an exchange once in this many steps.
const STEPS_PER_EXCHANGE: usize = 5;

struct Simulation {
    budgets: Vec<Budget<Allowance>>,
    claims: Vec<Vec<Claim>>,
    steps: usize,
    has_store: bool,
}

impl Simulation {
    fn new(proxies: usize, count: u32, seconds: u64) -> Self {
        let rate = Rate::new(count, Duration::from_secs(seconds));
        let budgets = (0..proxies).map(|_| Budget::new(rate, 16, rate.period * 2)).collect();
        let claims = vec![Vec::new(); proxies];
        let mut simulation = Self { budgets, claims, steps: 0, has_store: true };
        simulation.run(STEPS_PER_EXCHANGE, &[]);
        simulation
    }

    /// Offers each proxy its number of commands in every step. Returns how many passed in all.
    fn run(&mut self, steps: usize, load: &[usize]) -> usize {
        let mut passed = 0;
        for _ in 0..steps {
            self.steps += 1;
            let now = start_of_time() + STEP * self.steps as u32;
            for (budget, &commands) in self.budgets.iter().zip(load) {
                let take = |bucket: &mut Allowance, rate| bucket.take(rate, 1, now);
                passed +=
                    (0..commands).filter(|_| budget.spend(<_>::default(), 1, now, take)).count();
            }
            for (at, budget) in self.budgets.iter().enumerate() {
                if self.has_store && (self.steps + at).is_multiple_of(STEPS_PER_EXCHANGE) {
                    let mut running: Vec<_> = self.claims.iter().map(Vec::as_slice).collect();
                    let previous = running.remove(at);
                    let others = Others { running, stopped: Vec::new() };
                    self.claims[at] = divide(budget, previous, &others, now);
                }
            }
        }
        passed
    }
}

#[test]
fn a_fleet_passes_about_as_much_as_one_proxy() {
    let loads: [&[usize]; 5] =
        [&[30, 0, 0], &[30, 30, 30], &[30, 1, 0], &[2, 2, 1], &[9, 0, 9, 0, 9, 0, 1, 0, 0, 0]];
    for (count, seconds) in [(1000, 1), (1000, 60), (100, 1)] {
        for load in loads {
            let alone = Simulation::new(1, count, seconds).run(500, &[load.iter().sum()]);
            let fleet = Simulation::new(load.len(), count, seconds).run(500, load);
            let percent = fleet * 100 / alone;
            assert!((85..=105).contains(&percent), "{percent}% of {count}/{seconds}s, {load:?}");
        }
    }
}

#[test]
fn load_that_moves_at_random_never_gets_much_more_than_the_budget() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (proxies, seconds) = (random.usize(2..6), random.u64(1..4));
        let (mut fleet, mut passed) = (Simulation::new(proxies, 300, seconds), 0);
        for _ in 0..20 {
            let load: Vec<_> = (0..proxies).map(|_| [0, 0, 1, 40][random.usize(..4)]).collect();
            fleet.has_store = random.u8(..5) > 0;
            passed += fleet.run(random.usize(1..60), &load);
            let budget = 300 + 3 * fleet.steps / seconds as usize;
            assert!(passed * 10 <= budget * 11, "seed {seed}: {passed} of {budget}");
        }
    }
}

#[test]
fn clients_that_wait_their_turn_get_the_fleets_rate() {
    for clients in [[200, 0, 0], [200, 200, 200], [200, 3, 0], [1, 1, 1]] {
        let (mut fleet, mut sent) = (Simulation::new(3, 100, 1), 0);
        let mut turns = clients.map(|clients| vec![start_of_time(); clients]);
        for step in 0..2000 {
            fleet.run(1, &[]);
            let now = start_of_time() + STEP * fleet.steps as u32;
            for (budget, turns) in fleet.budgets.iter().zip(&mut turns) {
                for turn in turns.iter_mut().filter(|turn| **turn <= now) {
                    *turn =
                        budget.spend(<_>::default(), 1, now, |it, rate| it.reserve(rate, 1, now));
                    sent += usize::from(step >= 1000);
                }
            }
        }
        assert!((850..=1150).contains(&sent), "{sent} in 10 s from {clients:?}");
    }
}

#[test]
fn a_spent_budget_cannot_be_spent_again_on_the_next_proxy() {
    let mut fleet = Simulation::new(3, 1000, 3600);
    let passed = [[30, 0, 0], [0, 30, 0], [0, 0, 30]].map(|load| fleet.run(100, &load));
    assert!(passed[0] > 900 && passed.iter().sum::<usize>() <= 1005, "{passed:?}");
}

#[test]
fn shares_last_without_the_store_and_become_equal_once_the_spender_is_idle() {
    let mut fleet = Simulation::new(3, 1000, 1);
    fleet.run(200, &[30, 0, 0]);
    fleet.has_store = false;
    let passed = fleet.run(1000, &[30, 0, 0]);
    assert!((9000..10_000).contains(&passed), "{passed}");

    fleet.has_store = true;
    fleet.run(200, &[]);
    assert!(fleet.claims.iter().all(Vec::is_empty), "{:?}", fleet.claims);
    assert_eq!(fleet.run(1, &[1000, 1000, 1000]), 999);
}
