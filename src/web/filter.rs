//! The search and the filters over findings, as the address of a page holds them.

use std::collections::BTreeSet;

use askama::Template;

use crate::{
    observe::{Finding, Findings, is_client},
    report::page::{
        self,
        format::{self, sender_filter},
    },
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

/// A filter, and the findings that pass it.
pub struct Selection<'a> {
    pub filter: &'a FindingFilter,
    pub findings: Vec<Finding>,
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

    /// `table` knows which instances of a service caused its findings.
    pub fn select(&self, all: &[Finding], table: &Findings) -> Selection<'_> {
        let is_from_client = |Finding { sender, .. }: &Finding| {
            self.client.is_empty() || is_client(&self.client, sender.name.as_deref(), sender.ip)
        };
        let passing = all.iter().filter(|it| is_from_client(it) && self.passes(it));
        let mut findings: Vec<_> = passing.cloned().collect();
        if !self.client.is_empty() {
            let parts = table.of_instance(&self.client);
            let known: BTreeSet<_> = parts.iter().map(Finding::key).collect();
            // Of an instance on another proxy, only the examples of the whole finding tell.
            let whole = all.iter().filter(|it| self.lists_client(it) && !known.contains(&it.key()));
            findings.extend(parts.into_iter().chain(whole.cloned()).filter(|it| self.passes(it)));
            Finding::sort(&mut findings);
        }
        Selection { filter: self, findings }
    }

    fn lists_client(&self, Finding { client_names, addresses, .. }: &Finding) -> bool {
        client_names.iter().any(|name| is_client(&self.client, Some(name), None))
            || addresses.iter().any(|&ip| is_client(&self.client, None, Some(ip)))
    }

    /// Tests all but the client.
    fn passes(&self, finding: &Finding) -> bool {
        let is = |wanted: &str, value: Option<&str>| wanted.is_empty() || value == Some(wanted);
        is(&self.service, finding.sender.service.as_deref())
            && is(&self.endpoint, finding.sender.endpoint.as_deref())
            && is(&self.rule, Some(&finding.rule))
            && is(&self.action, Some(finding.action.as_str()))
            && (self.search.is_empty() || self.finds_words(finding))
    }

    /// A word may be any part of a name. In a sentence it must start a word, or else `lock` would
    /// find everything that was blocked.
    fn finds_words(&self, finding: &Finding) -> bool {
        let Finding { rule, detail, harm, fix, script, .. } = finding;
        let ((name, note), subject) = (page::sender_of(finding), finding.subject());
        let script = script.as_deref().unwrap_or_default();
        let shown = |text: String| format::visible(&text).to_lowercase();
        let names = shown(format!("{rule} {subject} {script} {name} {note}"));
        let sentences = shown(format!("{} {detail} {harm} {fix}", finding.done().label));
        let starts_word = |(at, _)| !sentences[..at].ends_with(char::is_alphabetic);
        (self.search.to_lowercase().split_whitespace())
            .all(|word| names.contains(word) || sentences.match_indices(word).any(starts_word))
    }
}

impl<'a> Selection<'a> {
    /// The form that edits the filter. Its menus offer what `all` and `table` hold.
    pub fn form(&self, all: &[Finding], table: &Findings) -> Form<'a> {
        let filter = self.filter;
        let each = |option: fn(&Finding) -> Option<String>| all.iter().filter_map(option);
        let clients = each(|it| {
            sender_filter(&it.sender).filter(|(name, _)| *name == "client").map(|it| it.1)
        });
        let mut menus = vec![
            Menu::new(
                "service",
                &filter.service,
                each(|it| it.sender.service.as_deref().map(Into::into)),
            ),
            Menu::new("client", &filter.client, clients.chain(table.instance_names())),
            Menu::new(
                "endpoint",
                &filter.endpoint,
                each(|it| it.sender.endpoint.as_deref().map(Into::into)),
            ),
            Menu::new("rule", &filter.rule, each(|it| Some(it.rule.to_string()))),
            Menu::new("action", &filter.action, each(|it| Some(it.action.to_string()))),
        ];
        menus.retain(|menu| !menu.options.is_empty());
        Form { filter, menus, shown: self.findings.len(), all: all.len() as u64 }
    }
}

impl<'a> Menu<'a> {
    /// The page is sent every two seconds. The address can name any option that is left out.
    const MAX_OPTIONS: usize = 500;

    fn new(name: &'static str, chosen: &'a str, offered: impl Iterator<Item = String>) -> Self {
        let mut options = BTreeSet::from_iter((!chosen.is_empty()).then(|| chosen.to_owned()));
        for option in offered {
            if options.len() < Self::MAX_OPTIONS {
                options.insert(option);
            }
        }
        Self { name, chosen, options }
    }
}
