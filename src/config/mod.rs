//! The configuration: its schema, its diagnostics and its reload.

mod model;

pub use model::*;
