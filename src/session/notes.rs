//! What is known of a command once it has been judged.

use std::sync::Arc;

use super::ttl::TtlNote;
use crate::guard::{DeferredCheck, Plan, Script};

/// A command's plan, and all that was found out for it. For most commands it stays empty.
#[derive(Default)]
pub struct Notes {
    pub plan: Plan,
    pub script: Option<Arc<Script>>,
    pub ttl: Option<TtlNote>,
    /// The most that the numbers in the reply to WAIT or WAITAOF may be.
    pub durable: Option<Box<[i64]>>,
    pub check: Option<Box<DeferredCheck>>,
    /// The command is CLIENT REPLY OFF or SKIP, and the server will obey it.
    pub silences: bool,
}

impl Notes {
    /// Whether the server is sent the command as the client sent it.
    #[inline]
    pub fn keeps_request(&self) -> bool {
        self.plan.keeps_request() && !self.ttl.as_ref().is_some_and(TtlNote::overrides)
    }

    /// Whether a rule acted on the command, or would have without an exception.
    #[inline]
    pub fn has_verdict(&self) -> bool {
        self.plan.verdict.is_some() || self.plan.exception.is_some()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(
            self,
            Self { plan, script: None, ttl: None, durable: None, check: None, silences: false }
                if plan.is_empty()
        )
    }
}
