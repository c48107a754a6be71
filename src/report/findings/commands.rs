//! Groups recorded commands by what a finding knows of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::UNIX_EPOCH,
};

use foldhash::HashMap;

use crate::{
    guard::{Action, ShapeFolder, fingerprint_of, rules},
    observe::{Finding, Sender},
    report::{Filter, Period, described::DescribedCommand, filter::folds_to, memo::Memo},
};

/// Past this many groups only commands that pass the filter start one, up to twice as many.
const MAX_GROUPS: usize = 50_000;
const SHAPES_PER_GROUP: usize = 16;
const EXAMPLES: usize = 5;

#[derive(Default)]
pub struct CommandGroups {
    /// By the group's fingerprint.
    groups: HashMap<u64, (Group, Commands)>,
    /// The group of each kind of command, with its fingerprint.
    known: Memo<(u64, Group)>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
        command: &DescribedCommand,
        passes: bool,
        filter: &Filter,
        folder: &mut ShapeFolder,
    ) {
        let &DescribedCommand { record, sender, instance, shapes, .. } = command;
        // An exception that keeps the rewrite leaves the verdict, but no finding.
        let rule = record.rule.as_deref().filter(|&rule| record.excepted_rule() != Some(rule));
        let verdict = (rule.zip(record.verdict))
            .map(|(rule, action)| (rule, action, record.enforced != Some(false)));
        let name = record.command();
        let db = record.db.filter(|_| name == "FLUSHDB");
        let (id, group) =
            self.known.get((name, sender, verdict, shapes, db, folder.folds()), || {
                let group = Group {
                    command: name.into(),
                    sender: sender.clone(),
                    verdict: verdict
                        .map(|(rule, action, enforced)| (rule.into(), action, enforced)),
                    shapes: folded(shapes, verdict.is_some(), folder),
                    db,
                };
                (fingerprint_of(&group), group)
            });
        if self.groups.len() >= MAX_GROUPS << usize::from(passes) && !self.groups.contains_key(id) {
            return;
        }

        let (_, commands) =
            self.groups.entry(*id).or_insert_with(|| (group.clone(), Commands::default()));
        commands.all += 1;
        commands.in_time += u64::from(filter.passes_time(record.time()));
        if passes {
            commands.passed += 1;
            Period::extend(&mut commands.period, record.time());
            if sender.service.is_some() {
                add_examples(&mut commands.names, instance.name.as_slice());
                add_examples(&mut commands.addresses, instance.ip.as_slice());
            }
        }
    }

    /// Merges the groups that were started before a position of their shapes folded.
    pub fn finish(self, folder: &ShapeFolder) -> BTreeMap<Group, Commands> {
        let mut groups = BTreeMap::<_, Commands>::new();
        for (mut group, commands) in BTreeMap::from_iter(self.groups.into_values()) {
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

fn folded(unfolded: &[String], has_verdict: bool, folder: &mut ShapeFolder) -> BTreeSet<String> {
    let mut shapes = BTreeSet::new();
    for shape in unfolded {
        // The proxy learns to fold from one key of each finding, and from no other command.
        let teaches = has_verdict && shapes.is_empty();
        shapes.insert(if teaches { folder.learn(shape) } else { folder.refold(shape) });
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
