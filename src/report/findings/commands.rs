//! Groups recorded commands by what a finding knows of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::UNIX_EPOCH,
};

use bstr::ByteSlice;
use foldhash::HashMap;

use crate::{
    guard::{Action, ShapeFolder, rules, shape},
    observe::{Finding, Sender},
    report::{Filter, Period, filter::folds_to, input::AuditRecord},
};

/// Past this many groups only commands that pass the filter start one, up to twice as many.
const MAX_GROUPS: usize = 50_000;
const SHAPES_PER_GROUP: usize = 16;
const EXAMPLES: usize = 5;

#[derive(Default)]
pub struct CommandGroups(HashMap<Group, Commands>);

#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group {
    pub command: String,
    pub sender: Sender,
    /// The rule, its action, and whether that was enforced.
    pub verdict: Option<(Arc<str>, Action, bool)>,
    pub shapes: BTreeSet<String>,
    /// Only a finding on FLUSHDB names its database.
    db: Option<u32>,
}

#[derive(Default, Clone)]
pub struct Commands {
    pub all: u64,
    pub in_time: u64,
    /// This count and the fields after it describe the commands that pass the filter.
    pub passed: u64,
    pub period: Option<Period>,
    pub names: Vec<Arc<str>>,
    pub addresses: Vec<IpAddr>,
}

impl CommandGroups {
    pub fn add(
        &mut self,
        record: &AuditRecord,
        passes: bool,
        filter: &Filter,
        folder: &mut ShapeFolder,
    ) {
        let (sender, command) = (record.sender(), record.command());
        let in_time = filter.passes_time(record.time()).into();
        let mut one = Commands { all: 1, in_time, ..Commands::default() };
        if passes {
            one.passed = 1;
            Period::extend(&mut one.period, record.time());
            one.names.extend(sender.service.as_ref().and(sender.name.clone()));
            one.addresses.extend(sender.service.as_ref().and(sender.ip));
        }
        // An exception that keeps the rewrite leaves the verdict, but no finding.
        let rule = record.rule.as_deref().filter(|&rule| record.excepted_rule() != Some(rule));
        let verdict = (rule.zip(record.verdict))
            .map(|(rule, action)| (rule.into(), action, record.enforced != Some(false)));

        // A search for a key rejects nearly every command, and their shapes would triple its time.
        let shapes = match passes || verdict.is_some() || filter.matcher.keys.is_empty() {
            true => shapes_of(record, verdict.is_some(), folder),
            false => BTreeSet::new(),
        };
        let db = record.db.filter(|_| command == "FLUSHDB");
        let group =
            Group { command: command.into(), sender: sender.grouped(), verdict, shapes, db };
        if self.0.len() < MAX_GROUPS << usize::from(passes) || self.0.contains_key(&group) {
            self.0.entry(group).or_default().merge(&one);
        }
    }

    /// Merges the groups that were started before a position of their shapes folded.
    pub fn finish(self, folder: &ShapeFolder) -> BTreeMap<Group, Commands> {
        let mut groups = BTreeMap::<_, Commands>::new();
        for (mut group, commands) in BTreeMap::from_iter(self.0) {
            group.shapes = group.shapes.iter().map(|shape| folder.refold(shape)).collect();
            groups.entry(group).or_default().merge(&commands);
        }
        groups
    }
}

impl Group {
    pub fn has_verdict_of(&self, finding: &Finding) -> bool {
        self.verdict.as_ref().is_some_and(|(rule, action, enforced)| {
            (rule, *action, *enforced) == (&finding.rule, finding.action, finding.enforced)
        }) && (finding.db.is_none() || finding.db == self.db)
    }

    pub fn has_key_of(&self, finding: &Finding) -> bool {
        let Some(folded) = &finding.shape else { return false };
        self.shapes.iter().any(|shape| folds_to(shape, folded))
    }

    pub fn may_have_caused(&self, finding: &Finding) -> bool {
        finding.shape.is_none() || self.shapes.is_empty() || self.has_key_of(finding)
    }

    /// What the commands show of a finding that has no record. It has yet to be counted.
    pub fn finding(&self) -> Option<Finding> {
        let (rule, action, enforced) = self.verdict.clone()?;
        let (harm, fix) = rules::find(&rule).map_or(("", ""), |rule| (rule.harm, rule.fix));
        let words = [&self.command].into_iter().chain(&self.shapes).map(String::as_str);
        Some(Finding {
            rule,
            action,
            enforced,
            command: self.command.clone(),
            shape: self.shapes.first().cloned(),
            db: self.db,
            script: None,
            sender: self.sender.clone(),
            addresses: Vec::new(),
            client_names: Vec::new(),
            count: 0,
            first: UNIX_EPOCH,
            last: UNIX_EPOCH,
            detail: "the log has the command, but not the details of its finding".into(),
            example: words.collect::<Vec<_>>().join(" "),
            harm: harm.into(),
            fix: fix.into(),
        })
    }
}

impl Commands {
    pub fn merge(&mut self, other: &Self) {
        self.all += other.all;
        self.in_time += other.in_time;
        self.passed += other.passed;
        self.period = Period::join(self.period, other.period);
        add_examples(&mut self.names, &other.names);
        add_examples(&mut self.addresses, &other.addresses);
    }
}

fn shapes_of(
    record: &AuditRecord,
    has_verdict: bool,
    folder: &mut ShapeFolder,
) -> BTreeSet<String> {
    let keys = record.keys.iter().map(|key| shape(key));
    let mut shapes = BTreeSet::new();
    for shape in keys.chain(record.shapes.iter().map(|shape| shape.to_str_lossy().into())) {
        // The proxy learns to fold from one key of each finding, and from no other command.
        let teaches = has_verdict && shapes.is_empty();
        shapes.insert(if teaches { folder.learn(&shape) } else { folder.refold(&shape) });
        if shapes.len() == SHAPES_PER_GROUP {
            break;
        }
    }
    shapes
}

fn add_examples<T: PartialEq + Clone>(examples: &mut Vec<T>, more: &[T]) {
    for example in more {
        if examples.len() < EXAMPLES && !examples.contains(example) {
            examples.push(example.clone());
        }
    }
}
