//! Copies of deleted keys.
