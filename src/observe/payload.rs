//! What the dashboard and the report count as bytes written and bytes read.
//!
//! They depend only on the command's name and the two sizes, since an audit record has no more.

use crate::command::{Access, Effect, Elements, Keys, Spec};

/// Nil, OK, an empty array and a small count are no longer than this.
pub const EMPTY_REPLY: u64 = b"+OK\r\n".len() as u64;

#[derive(Debug, Default, Clone, Copy)]
pub struct Payload {
    pub written: u64,
    pub read: u64,
}

impl Payload {
    /// The sizes are those of the request and the reply. A command that failed has no payload.
    pub fn of(spec: &Spec, request_size: u64, reply_size: u64) -> Self {
        let stores = spec.access == Access::Write
            && !spec.removes_elements()
            && !matches!(spec.effect, Effect::Deletes(_) | Effect::Expires | Effect::Persists);
        let has_data = reply_size > EMPTY_REPLY && (spec.name == "SET" || may_return_value(spec));
        Self {
            written: if stores { request_size } else { 0 },
            read: if has_data { reply_size } else { 0 },
        }
    }
}

/// Reads, and the writes that answer with data or send it to another server.
pub fn may_return_value(spec: &Spec) -> bool {
    const WRITES: &str =
        "BITFIELD GEORADIUS GEORADIUSBYMEMBER MIGRATE PSYNC SORT SYNC XAUTOCLAIM XCLAIM XREADGROUP";
    spec.access == Access::Read
        || spec.is_counter()
        || spec.effect == Effect::Opaque
        || spec.is_outside_table()
        || spec.elements() == Elements::Pops
        || (spec.name.contains("GET") && spec.keys != Keys::None)
        || WRITES.split(' ').any(|name| name == spec.name)
}
