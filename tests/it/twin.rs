//! Twin tests: one scenario, run directly and through the proxy, whose outcomes must agree.
//!
//! A scenario returns what its clients saw. Each test then checks that outcome too, so that it
//! cannot pass by going wrong in the same way twice.

mod cancellation;
mod capacity;
mod closes;
mod harness;
mod identity;
mod isolation;
mod scripts;
mod state;
mod transactions;
mod ttl;
