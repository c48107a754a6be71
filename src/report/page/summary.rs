//! The headline of a page, and the figures beside it.

use askama::Template;
use foldhash::HashSet;

use super::format;
use crate::{
    guard::Action,
    observe::{Finding, wording::ActionWords},
};

#[derive(Template)]
#[template(path = "summary.html")]
pub struct Summary {
    pub headline: String,
    pub explanation: String,
    pub saw_nothing: bool,
    /// Each with its class, its label and its figure.
    pub tiles: Vec<(&'static str, &'static str, String)>,
}

impl Summary {
    /// `enforced` chooses the tiles that show even at 0. Those of the other mode show if they count
    /// anything, as after a change of mode or with a service in another mode.
    pub fn new(findings: &[Finding], commands: Option<u64>, enforced: bool) -> Self {
        let rules: HashSet<_> = findings.iter().map(|finding| &finding.rule).collect();
        let saw_nothing = findings.is_empty() && commands == Some(0);
        let scope = commands.map(|commands| format!(" in {}", format::plural(commands, "command")));
        let scope = scope.unwrap_or_default();
        let (headline, explanation) = match rules.len() {
            0 if saw_nothing => ("No traffic".into(), "No client has sent a command.".into()),
            0 => ("All clear".into(), format!("No findings{scope}.")),
            rules => (
                format!("{} to fix", format::plural(rules as u64, "problem")),
                format!(
                    "{} from {}{scope}.",
                    format::plural(findings.len() as u64, "finding"),
                    senders(findings),
                ),
            ),
        };
        let tile = |(action, is_enforced): (Action, bool)| {
            let label = ActionWords::of(action, is_enforced).label;
            let counted = findings.iter().filter(|finding| finding.done().label == label);
            let count = counted.fold(0u64, |sum, finding| sum.saturating_add(finding.count));
            let class = if count == 0 { "off" } else { action.as_str() };
            let shows_zero = is_enforced == enforced && action != Action::Delay;
            (count > 0 || shows_zero).then(|| (class, label, format::count(count)))
        };
        let kinds = [
            (Action::Block, true),
            (Action::Block, false),
            (Action::Rewrite, true),
            (Action::Rewrite, false),
            (Action::Delay, true),
            (Action::Delay, false),
            (Action::Warn, enforced),
        ];
        let tiles = kinds.into_iter().filter_map(tile).collect();
        Self { headline, explanation, saw_nothing, tiles }
    }
}

/// Such as `3 services and 1 client`, where a client is a sender without a service.
fn senders(findings: &[Finding]) -> String {
    let senders = || findings.iter().map(|finding| &finding.sender);
    let services: HashSet<_> = senders().filter_map(|sender| sender.service.as_ref()).collect();
    let clients: HashSet<_> = senders().filter(|sender| sender.service.is_none()).collect();
    let counts = [(services.len(), "service"), (clients.len(), "client")];
    let counts = counts.into_iter().filter(|&(count, _)| count > 0);
    counts.map(|(count, noun)| format::plural(count as u64, noun)).collect::<Vec<_>>().join(" and ")
}
