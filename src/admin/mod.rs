//! Tasks that talk to the servers directly, with a login of their own: `doctor`, `scan` and `restore`.

mod connection;
pub mod doctor;
pub mod restore;
pub mod scan;
mod servers;

pub use servers::Servers;
