//! The undo store: copies of deleted keys, their format, and the writer and reader.
