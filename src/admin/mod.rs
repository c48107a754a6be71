//! Tasks that talk to the servers directly, with a login of their own: `scan` and `restore`.

mod connection;
pub mod restore;
pub mod scan;
mod servers;

pub use servers::Servers;
