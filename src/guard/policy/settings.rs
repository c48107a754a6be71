//! The numbers that the configuration can change for a built-in rule.

use std::time::Duration;

use crate::guard::Rate;

/// A field of a rule's table in the configuration. Its default also gives its type.
#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    pub default: Value,
    pub about: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value {
    Count(u64),
    Bytes(u64),
    Percent(u64),
    Time(Duration),
    Rate(Rate),
}

/// The settings that the configuration changed.
#[derive(Debug, Clone, Default)]
pub struct Settings(pub Vec<(&'static str, Value)>);

impl Settings {
    pub fn value(&self, setting: &Setting) -> Value {
        let changed = self.0.iter().find(|(name, _)| *name == setting.name);
        changed.map_or(setting.default, |&(_, value)| value)
    }

    /// A count, a size in bytes, a percentage, or a time in milliseconds.
    pub fn number(&self, setting: &Setting) -> u64 {
        match self.value(setting) {
            Value::Count(number) | Value::Bytes(number) | Value::Percent(number) => number,
            Value::Time(time) => time.as_millis() as u64,
            Value::Rate(rate) => rate.count.get().into(),
        }
    }

    /// A setting that is no rate counts as that many in a second.
    pub fn rate(&self, setting: &Setting) -> Rate {
        match self.value(setting) {
            Value::Rate(rate) => rate,
            _ => Rate::new(self.number(setting) as u32, Duration::from_secs(1)),
        }
    }

    pub fn time(&self, setting: &Setting) -> Duration {
        Duration::from_millis(self.number(setting))
    }
}
