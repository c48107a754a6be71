//! The bounds on what one client can make the proxy hold.

use crate::resp::RequestLimits;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub request: RequestLimits,
    /// The most bytes that may be buffered for one client, in both directions together.
    pub client_buffer: usize,
}

/// Redis's own defaults, so that nothing that works directly is refused.
impl Default for Limits {
    fn default() -> Self {
        let request = RequestLimits { args: 16 << 20, arg_bytes: 512 << 20, bytes: 1 << 30 };
        Self { request, client_buffer: 2 << 30 }
    }
}
