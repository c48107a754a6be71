//! `respguard doctor`: says which rules and features work on a server, for one user.

use std::{collections::BTreeMap, process::ExitCode};

use super::{
    page::{TextPage, coloured, dimmed},
    servers::ServerFlags,
};
use crate::{
    admin::doctor::{Diagnosis, examine, user_of},
    config::{Config, Topology},
    guard::Action,
    observe::{
        needs::{Impairment, Setup, State, table},
        printable,
    },
};

#[derive(clap::Args)]
#[command(
    after_help = "Put the app's login in the URL, which RESPGUARD_UPSTREAM hides from other \
    users of the machine. RESPGUARD_USER and RESPGUARD_PASSWORD are the proxy's own login, and \
    also stand for the app's if the URL has none.\n\
    The exit code is 1 if something that the configuration uses is reduced or off."
)]
#[command(mut_arg("db", |db| db.help("The app's database [default: the URL's, or 0]")))]
#[command(mut_arg("config", |config| config.help("The proxy's configuration file")))]
pub struct DoctorFlags {
    #[command(flatten)]
    servers: ServerFlags,
}

struct Report<'a> {
    config: &'a Config,
    diagnosis: Diagnosis,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: DoctorFlags) -> anyhow::Result<ExitCode> {
    let mut choice = flags.servers.load()?;
    let servers = choice.find_servers().await?;
    let diagnosis = examine(&servers, &choice.config, choice.db.unwrap_or(0)).await?;
    let report = Report { config: &choice.config, diagnosis };
    report.page(&servers.addresses()).print()?;
    Ok(ExitCode::from(u8::from(!report.is_fine())))
}

impl Report<'_> {
    fn page(&self, addresses: &[String]) -> TextPage {
        let Diagnosis { version, user, is_cluster, own_login_fault, .. } = &self.diagnosis;
        let own_login = match (&self.config.server.endpoints[0].login, own_login_fault) {
            (_, Some(fault)) => coloured(Action::Block, fault),
            (Some(login), None) => printable(&user_of(Some(login))).to_string(),
            (None, None) => "none".into(),
        };
        let mut page = TextPage::default();
        page.heading("Server");
        page.facts([
            ("address", addresses.join(", ")),
            ("version", version.clone()),
            ("app's user", printable(user).to_string()),
            ("proxy's own login", own_login),
        ]);
        page.heading("Rules");
        page.table(self.config.policy.rules().iter().map(|rule| match rule.action {
            Action::Off => [&rule.info.id, "off", "The configuration turns it off."].map(dimmed),
            _ => self.row(&rule.info.id),
        }));
        page.heading("Features");
        let features = table::FEATURES.into_iter();
        let features = features.filter(|&feature| feature != table::NODE_LIST || *is_cluster);
        page.table(features.map(|feature| self.row(feature)));
        self.conclude(&mut page);
        page
    }

    fn row(&self, feature: &str) -> [String; 3] {
        let impairments = self.diagnosis.impairments.iter();
        let impairments: Vec<_> = impairments.filter(|it| it.features.contains(&feature)).collect();
        let state = impairments.iter().map(|it| it.state).max().unwrap_or(State::Working);
        let mut notes = Vec::new();
        for explanation in impairments.iter().map(|impairment| impairment.explanation()) {
            // The nodes of a cluster usually give the same answers.
            if !notes.contains(&explanation) {
                notes.push(explanation);
            }
        }
        if !self.uses(feature) && feature != table::RESTORE {
            notes.push(dimmed("The configuration does not use it."));
        }
        let state = match state {
            State::Working => state.to_string(),
            State::Reduced => coloured(Action::Warn, state),
            State::Off => coloured(Action::Block, state),
        };
        [feature.into(), state, notes.join(" ")]
    }

    fn conclude(&self, page: &mut TextPage) {
        let mut grants = BTreeMap::<_, Vec<&str>>::new();
        for impairment in self.impairments_in_use() {
            for word in &impairment.acl {
                let words = grants.entry(&impairment.user).or_default();
                if !words.contains(&&**word) {
                    words.push(word);
                }
            }
        }
        if !grants.is_empty() {
            page.heading("To grant what the configuration needs");
        }
        for (user, words) in grants {
            page.verbatim(2, format_args!("ACL SETUSER {} {}", printable(user), words.join(" ")));
        }
        if self.impairments_in_use().any(|it| it.takes_own_login && !it.acl.is_empty()) {
            page.paragraph(
                2,
                "SLOWLOG, INFO and FUNCTION LIST show what other clients do, so they are better \
                granted to a login of the proxy's own: RESPGUARD_USER and RESPGUARD_PASSWORD.",
            );
        }
        if self.lacks_cluster_section() {
            page.gap();
            page.paragraph(0, "The server is a cluster, so the configuration needs [cluster].");
        } else if self.is_fine() {
            page.gap();
            page.paragraph(0, "Everything that the configuration uses works.");
        }
    }

    fn is_fine(&self) -> bool {
        self.impairments_in_use().next().is_none()
            && self.diagnosis.own_login_fault.is_none()
            && !self.lacks_cluster_section()
    }

    fn lacks_cluster_section(&self) -> bool {
        let topology = &self.config.server.endpoints[0].topology;
        self.diagnosis.is_cluster && !matches!(topology, Topology::Cluster(_))
    }

    fn impairments_in_use(&self) -> impl Iterator<Item = &Impairment> {
        let is_in_use = |it: &&Impairment| it.features.iter().any(|feature| self.uses(feature));
        self.diagnosis.impairments.iter().filter(is_in_use)
    }

    fn uses(&self, feature: &str) -> bool {
        let Config { server, policy, .. } = self.config;
        Setup::of(server, &server.endpoints[0]).uses(policy, feature)
    }
}
