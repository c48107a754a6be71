//! `respguard scan`.
