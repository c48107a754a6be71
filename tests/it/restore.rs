//! `respguard restore`.
