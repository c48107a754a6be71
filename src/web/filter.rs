//! The search and the filters over findings, as the address of a page holds them.

use std::collections::BTreeSet;

use askama::Template;

use crate::{
    observe::Finding,
    report::page::format::{self, sender_filter},
};

/// Passes a finding if every field that is not empty matches.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct FindingFilter {
    /// Words that must all occur in the finding, in any case.
    search: String,
    service: String,
    /// A client's name or address.
    client: String,
    endpoint: String,
    pub rule: String,
    action: String,
}

#[derive(Template)]
#[template(path = "filter.html")]
pub struct Form<'a> {
    filter: &'a FindingFilter,
    menus: Vec<Menu<'a>>,
    shown: usize,
    all: u64,
}

struct Menu<'a> {
    name: &'static str,
    chosen: &'a str,
    options: BTreeSet<String>,
}

impl FindingFilter {
    pub fn parse(query: Option<&str>) -> Self {
        let mut filter = Self::default();
        for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            let field = match &*name {
                "q" => &mut filter.search,
                "service" => &mut filter.service,
                "client" => &mut filter.client,
                "endpoint" => &mut filter.endpoint,
                "rule" => &mut filter.rule,
                "action" => &mut filter.action,
                _ => continue,
            };
            *field = value.into_owned();
        }
        filter
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn passes(&self, finding: &Finding) -> bool {
        let is = |wanted: &str, value: Option<&str>| wanted.is_empty() || value == Some(wanted);
        is(&self.service, finding.sender.service.as_deref())
            && is(&self.endpoint, finding.sender.endpoint.as_deref())
            && is(&self.rule, Some(&finding.rule))
            && is(&self.action, Some(finding.action.as_str()))
            && (self.client.is_empty() || self.names_client(finding))
            && (self.search.is_empty() || self.finds_words(finding))
    }

    /// The form that edits this filter. Its menus offer what `findings` hold.
    pub fn form(&self, findings: &[Finding]) -> Form<'_> {
        let menu = |name, chosen, option: fn(&Finding) -> Option<String>| {
            let mut menu = Menu { name, chosen, options: BTreeSet::new() };
            menu.options.extend(findings.iter().filter_map(option));
            menu.options.extend((!menu.chosen.is_empty()).then(|| menu.chosen.to_owned()));
            menu
        };
        let mut menus = vec![
            menu("service", &self.service, |it| it.sender.service.as_deref().map(Into::into)),
            menu("client", &self.client, |it| {
                sender_filter(&it.sender).filter(|(name, _)| *name == "client").map(|it| it.1)
            }),
            menu("endpoint", &self.endpoint, |it| it.sender.endpoint.as_deref().map(Into::into)),
            menu("rule", &self.rule, |it| Some(it.rule.to_string())),
            menu("action", &self.action, |it| Some(it.action.to_string())),
        ];
        menus.retain(|menu| !menu.options.is_empty());
        let shown = findings.iter().filter(|finding| self.passes(finding)).count();
        Form { filter: self, menus, shown, all: findings.len() as u64 }
    }

    fn names_client(&self, finding: &Finding) -> bool {
        let mut names = finding.sender.name.iter().chain(&finding.client_names);
        let mut addresses = finding.sender.ip.iter().chain(&finding.addresses);
        names.any(|name| **name == self.client)
            || self
                .client
                .parse()
                .is_ok_and(|wanted: std::net::IpAddr| addresses.any(|&ip| ip == wanted))
    }

    fn finds_words(&self, finding: &Finding) -> bool {
        let Finding { rule, detail, script, .. } = finding;
        let (label, subject, origin) = (finding.done().label, finding.subject(), finding.origin());
        let script = script.as_deref().unwrap_or_default();
        let text = format!("{rule} {label} {subject} {detail} {script} {origin}").to_lowercase();
        self.search.to_lowercase().split_whitespace().all(|word| text.contains(word))
    }
}
