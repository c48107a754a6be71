//! What a key's name says: its shape, its words, and the patterns that it matches.

mod glob;
mod last_shape;
mod sample;
mod shape;
mod shape_folder;
mod shape_id;
mod words;

pub use glob::Glob;
pub use last_shape::with_shape;
pub(super) use sample::KeySample;
pub use shape::{PLACEHOLDERS, shape, write_shape};
pub use shape_folder::ShapeFolder;
pub use shape_id::shape_fingerprint;
pub use words::{has_word, is_named_like_a_job, is_named_like_a_lock};
