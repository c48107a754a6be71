//! Running under a supervisor: logs, signals and limits.
