//! What Linux knows about a process.

use std::fs;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use super::Process;

impl Process {
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    /// A field of its status in megabytes, such as `RssAnon` now or `VmHWM` at the peak.
    pub fn megabytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let kilobytes =
            status.split_whitespace().skip_while(|word| !word.starts_with(field)).nth(1);
        kilobytes.unwrap().parse::<u64>().unwrap() / 1024
    }

    /// Hundredths of a second on a processor.
    pub fn cpu_ticks(&self) -> u64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    /// Changes a soft limit while it runs.
    pub fn limit(&self, resource: Resource, most: u64) {
        let limit = Rlimit { current: Some(most), ..getrlimit(resource) };
        prlimit(Pid::from_raw(self.id() as i32), resource, limit).unwrap();
    }
}
