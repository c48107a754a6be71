//! The server's own count of calls and time for each command, from INFO commandstats.

use foldhash::HashMap;

use crate::command::{self, Spec};

/// By each command's position in the table.
#[derive(Default)]
pub struct CommandStats(HashMap<usize, Calls>);

#[derive(Debug, Default, Clone, Copy)]
pub struct Calls {
    pub count: f64,
    pub seconds: f64,
}

impl CommandStats {
    /// Reads lines such as `cmdstat_config|get:calls=2,usec=31,...`. `None` if there is no such line.
    pub fn parse(info: &[u8]) -> Option<Self> {
        let entry = |line: &str| {
            let (name, fields) = line.strip_prefix("cmdstat_")?.split_once(':')?;
            let spec = command::find(name).filter(|spec| !spec.is_outside_table())?;
            let number = |name: &str| {
                let value = fields.split(',').find_map(|field| field.strip_prefix(name))?;
                Some(value.parse::<u64>().ok()? as f64)
            };
            Some((spec.id, Calls { count: number("calls=")?, seconds: number("usec=")? / 1e6 }))
        };
        let stats: HashMap<_, _> = str::from_utf8(info).ok()?.lines().filter_map(entry).collect();
        (!stats.is_empty()).then_some(Self(stats))
    }

    /// The calls of a command since `earlier`, if there were any.
    pub fn since(&self, earlier: &Self, spec: &Spec) -> Option<Calls> {
        let now = self.0.get(&spec.id)?;
        // The counts start again after a restart, a failover or CONFIG RESETSTAT.
        let before =
            earlier.0.get(&spec.id).filter(|it| it.count <= now.count && it.seconds <= now.seconds);
        let before = before.copied().unwrap_or_default();
        let calls =
            Calls { count: now.count - before.count, seconds: now.seconds - before.seconds };
        (calls.count > 0.0).then_some(calls)
    }
}
