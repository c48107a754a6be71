//! What takes part in the benchmark.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    Direct,
    /// A direct connection, while another client saves MONITOR's output to a file.
    Monitor,
    Twemproxy,
    Predixy,
    Haproxy,
    /// The default rules and one worker. Each of those below adds one setting.
    Respguard,
    /// No lanes, and no reuse of connections.
    ShareOff,
    /// A rule of the team's that names the command of the load, and other keys.
    OneRule,
    ThousandRules,
    /// A TTL policy that covers the keys of the load.
    OnePolicy,
    /// The same, among 999 others that begin like it.
    ThousandPolicies,
    /// A TTL policy that does not cover the keys of the load.
    OtherPolicy,
    /// An audit log of every command.
    Audit,
    /// The server's user has `-@dangerous`.
    FewRights,
    /// As teams run it: that user, a TTL policy, an audit log of writes, the dashboard and a fleet store.
    Deployed,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Monitor => "direct-monitor",
            Self::Twemproxy => "twemproxy",
            Self::Predixy => "predixy",
            Self::Haproxy => "haproxy",
            Self::Respguard => "respguard",
            Self::ShareOff => "respguard-share-off",
            Self::OneRule => "respguard-1-rule",
            Self::ThousandRules => "respguard-1000-rules",
            Self::OnePolicy => "respguard-1-policy",
            Self::ThousandPolicies => "respguard-1000-policies",
            Self::OtherPolicy => "respguard-outside-policy",
            Self::Audit => "respguard-audit",
            Self::FewRights => "respguard-few-rights",
            Self::Deployed => "respguard-deployed",
        }
    }

    pub fn has_policy_for_load(self) -> bool {
        matches!(self, Self::OnePolicy | Self::ThousandPolicies | Self::Deployed)
    }

    pub fn is_respguard(self) -> bool {
        self >= Self::Respguard
    }
}
