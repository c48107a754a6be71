//! Estimates the server's time for a command from its sizes and its timing.
//!
//! Latency alone would not do, since a command that only waits for a slow one takes as long. Most
//! commands do work in proportion to their bytes. For the others, the quickest reply to the same
//! kind of command shows what it takes when nothing is in its way.

use std::time::Duration;

use crate::{
    command::{COMMANDS, Role, ScriptRole, Spec},
    observe::traffic::Ranking,
};

/// What any command takes to run, and what each of its bytes adds, in seconds. The elements of a
/// collection cost far more than the bytes of a string.
const PER_COMMAND: f64 = 0.5e-6;
const PER_STRING_BYTE: f64 = 0.2e-9;
const PER_COLLECTION_BYTE: f64 = 8e-9;
/// The least that a script, a SORT or the like takes.
const PER_UNSIZED_COMMAND: f64 = 5e-6;
/// Reading a request and writing its reply, which the server leaves out of its own figures.
const TRANSFER_PER_COMMAND: f64 = 0.5e-6;
const TRANSFER_PER_BYTE: f64 = 0.5e-9;
/// From this many bytes a collection is timed too, since servers differ much in what it costs them.
const LARGE_COLLECTION: u64 = 128 << 10;
/// A server whose quickest reply is slower than this is taken to be busy, and not far away.
const LONGEST_ROUND_TRIP: f64 = 2e-3;
/// The quickest reply is remembered for one to two such periods.
const PERIOD: Duration = Duration::from_mins(10);

/// Commands that can work for long, although their request and their reply are small.
const UNSIZED: &str = "BITCOUNT BITOP BITPOS COPY DEBUG DEL FLUSHALL FLUSHDB GEORADIUS \
    GEORADIUSBYMEMBER GEORADIUSBYMEMBER_RO GEORADIUS_RO GEOSEARCH GEOSEARCHSTORE HSCAN KEYS LCS \
    LINDEX LINSERT LPOS LREM LSET LTRIM PFCOUNT PFMERGE SAVE SCAN SDIFF SDIFFSTORE SINTER SINTERCARD \
    SINTERSTORE SORT SORT_RO SSCAN SUNION SUNIONSTORE XTRIM ZDIFF ZDIFFSTORE ZINTER ZINTERCARD \
    ZINTERSTORE ZRANGESTORE ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE ZSCAN ZUNION ZUNIONSTORE";

/// An answered command.
pub struct Work {
    pub spec: &'static Spec,
    /// Those of the request and of the reply.
    pub bytes: u64,
    /// `None` if it says nothing about the server, as for a command that blocks.
    pub latency: Option<Duration>,
    /// When it was answered, counted from any fixed time.
    pub ended: Duration,
    /// How many commands it stands for.
    pub weight: f64,
    pub server: u64,
    /// The same for commands that should take about as long: those with one server, sender, name,
    /// key shape and script.
    pub kind: u64,
}

/// The seconds for all the commands that a [`Work`] stands for.
#[derive(Debug, Default, Clone, Copy)]
pub struct Cost {
    pub running: f64,
    pub transfer: f64,
    /// How much later the replies came than the server's quickest.
    pub waiting: f64,
}

pub struct CostModel {
    /// For each row of the command table, whether only its timing shows its cost.
    is_unsized: Vec<bool>,
    servers: Ranking<Quickest>,
    kinds: Ranking<Kind>,
}

#[derive(Default)]
struct Kind {
    quickest: Quickest,
    /// The commands of one kind ran one after another, so no moment is charged to two of them.
    charged_until: f64,
}

/// The least latency in the present period and in the one before.
#[derive(Default)]
struct Quickest {
    period: u64,
    seconds: [Option<f64>; 2],
}

impl CostModel {
    pub fn estimate(&mut self, work: &Work) -> Cost {
        let (spec, bytes, is_unsized) = (work.spec, work.bytes as f64, self.is_unsized(work.spec));
        let per_command = if is_unsized { PER_UNSIZED_COMMAND } else { PER_COMMAND };
        let per_byte = if spec.role == Role::Short { PER_STRING_BYTE } else { PER_COLLECTION_BYTE };
        let mut cost = Cost {
            running: (per_command + per_byte * bytes) * work.weight,
            transfer: (TRANSFER_PER_COMMAND + TRANSFER_PER_BYTE * bytes) * work.weight,
            waiting: 0.0,
        };
        let may_block = matches!(spec.role, Role::Blocking | Role::StreamRead | Role::Wait);
        let Some(latency) = work.latency.filter(|_| !may_block) else { return cost };
        let latency = latency.as_secs_f64();
        let server = self.servers.add(work.server, 1.0, Quickest::default);
        let quickest_of_all = server.add(latency, work.ended);
        // A KEYS that runs as a series of SCANs is late by its own work.
        if !spec.lists_keys() {
            cost.waiting = (latency - quickest_of_all) * work.weight;
        }
        let is_large = spec.role != Role::Short && work.bytes >= LARGE_COLLECTION;
        if is_unsized || is_large {
            let id = work.kind.wrapping_add(if is_large { work.bytes.ilog2().into() } else { 0 });
            let kind = self.kinds.add(id, 1.0, Kind::default);
            // Doubling the round trip allows for its jitter.
            let round_trip = (2.0 * quickest_of_all).min(LONGEST_ROUND_TRIP);
            let each = (kind.quickest.add(latency, work.ended) - round_trip).max(0.0);
            let end = work.ended.as_secs_f64();
            let start = kind.charged_until.max(end - latency * work.weight).min(end);
            kind.charged_until = end.min(start + each * work.weight);
            cost.running = cost.running.max(kind.charged_until - start);
        }
        cost
    }

    pub(super) fn is_unsized(&self, spec: &Spec) -> bool {
        self.is_unsized[spec.id]
    }
}

impl Default for CostModel {
    fn default() -> Self {
        let is_unsized = |spec: &Spec| {
            runs_script(spec)
                || spec.role == Role::Unknown
                || UNSIZED.split(' ').any(|name| name == spec.name)
        };
        Self {
            is_unsized: COMMANDS.iter().map(is_unsized).collect(),
            servers: Ranking::with_capacity(4096),
            kinds: Ranking::with_capacity(4096),
        }
    }
}

impl Cost {
    pub fn seconds(&self) -> f64 {
        self.running + self.transfer
    }
}

impl Quickest {
    /// Takes in a latency, and returns the least.
    fn add(&mut self, latency: f64, ended: Duration) -> f64 {
        let period = ended.as_secs() / PERIOD.as_secs();
        if period > self.period {
            (self.period, self.seconds) = (period, [None, self.seconds[0]]);
        }
        self.seconds[0] = Some(self.seconds[0].map_or(latency, |least| least.min(latency)));
        self.seconds.into_iter().flatten().fold(latency, f64::min)
    }
}

pub(super) fn runs_script(spec: &Spec) -> bool {
    use ScriptRole::{CallFunction, Eval, EvalSha};
    matches!(spec.role, Role::Script(Eval | EvalSha | CallFunction))
}
