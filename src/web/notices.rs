//! What is wrong with the proxy itself.

use super::api::{EndpointView, StatusView};
use crate::{observe::needs, report::page::format};

/// The API lists them all.
const MAX_REFUSALS: usize = 8;

pub struct Notice {
    /// `block` is red, and `warn` is amber.
    pub class: &'static str,
    /// A few words for the header and the tab's title.
    pub badge: String,
    /// A sentence that starts the notice at the top of the page.
    pub headline: &'static str,
    pub text: String,
}

pub fn notices(status: &StatusView) -> Vec<Notice> {
    let mut notices = Vec::new();
    notices.extend(status.endpoints.iter().filter(|it| !it.upstream_up).map(|endpoint| {
        Notice {
            class: "block",
            badge: (endpoint.name.as_ref())
                .map_or("Redis is down".into(), |name| format!("Redis is down on {name}")),
            headline: "The upstream does not answer.",
            text: format!(
                "Clients of {} cannot be served until {} is back.",
                endpoint.listen, endpoint.upstream
            ),
        }
    }));
    notices.extend(status.endpoints.iter().filter_map(refusals));
    notices.extend(status.rejected_config.as_ref().map(|mistake| Notice {
        class: "warn",
        badge: "Config rejected".into(),
        headline: "The configuration file was rejected.",
        text: format!("The previous policy stays in force, but a restart would fail: {mistake}"),
    }));
    notices.extend((!status.awaiting_restart.is_empty()).then(|| Notice {
        class: "warn",
        badge: "Restart needed".into(),
        headline: "Some settings in the file are not in force.",
        text: format!("These change only with a restart: {}.", status.awaiting_restart.join(", ")),
    }));
    notices.extend((status.audit_lost > 0).then(|| Notice {
        class: "block",
        badge: "Audit records lost".into(),
        headline: "The audit log has a gap.",
        text: format::plural(status.audit_lost, "record")
            + " could not be written; check its disk.",
    }));
    notices.extend(status.fleet.as_ref().and_then(|fleet| {
        let (error, store) = (fleet.error.as_ref()?, &fleet.store);
        let limits = match fleet.last_exchange {
            Some(_) => {
                "keeps its last share of each limit, and the others’ findings as it last read them"
            }
            None => "has not yet learned of the others, and applies each limit alone",
        };
        Some(Notice {
            class: "warn",
            badge: "Fleet store down".into(),
            headline: "The store for the fleet fails.",
            text: format!(
                "This proxy {limits}. Rankings are its own. The error from {store}: {error}"
            ),
        })
    }));
    notices.extend(status.drill_faults.map(|faults| Notice {
        class: "warn",
        badge: "Drills on".into(),
        headline: "This proxy was started with --drills.",
        text: format!(
            "The drills in its policy have injected {}.",
            format::plural(faults, "fault")
        ),
    }));
    notices.extend(status.draining.then(|| Notice {
        class: "warn",
        badge: "Shutting down".into(),
        headline: "Shutting down.",
        text: "Commands in flight are being finished, and no new client is accepted.".into(),
    }));
    notices
}

fn refusals(endpoint: &EndpointView) -> Option<Notice> {
    let mut sentences = needs::summarize(&endpoint.impairments);
    if sentences.len() > MAX_REFUSALS {
        sentences.truncate(MAX_REFUSALS);
        sentences.push("/api/status lists more.".into());
    }
    let place = endpoint.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    (!sentences.is_empty()).then(|| Notice {
        class: "warn",
        badge: format!("Checks refused{place}"),
        headline: "Some rules or features cannot work.",
        text: sentences.join(" "),
    })
}
