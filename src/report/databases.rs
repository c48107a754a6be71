//! Tells which findings belong to the databases of `--db`. Most findings name no database, so this
//! goes by where their commands ran.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use foldhash::HashMap;

use super::{
    Filter,
    counts::BoundedMap,
    filter::{reaches_every_db, spec_of},
    input::{AuditRecord, Event},
    style::counted,
};
use crate::{
    command::Spec,
    guard::{fingerprint_of, shape},
    observe::{Finding, FindingKey},
};

pub struct DatabaseUse(BoundedMap<Commands>);

/// The commands that have the same name, sender, verdict and key shape.
struct Commands {
    /// The fingerprint of the name and the sender.
    source: u64,
    rule: Option<String>,
    /// `None` counts the commands of all shapes.
    shape: Option<String>,
    wanted: u64,
    elsewhere: u64,
}

impl DatabaseUse {
    pub fn new() -> Self {
        Self(BoundedMap::new(|commands| match commands.rule {
            Some(_) => u64::MAX,
            None => commands.wanted + commands.elsewhere,
        }))
    }

    pub fn add(&mut self, record: &AuditRecord, spec: &Spec, filter: &Filter) {
        if filter.dbs.is_empty()
            || record.event != Event::Command
            || !filter.passes_time(record.time())
        {
            return;
        }
        let source = fingerprint_of((record.command(), &record.sender().grouped()));
        let (rule, is_wanted) = (record.rule.as_deref(), filter.passes_db(record, spec));
        let shapes = record.shapes.iter().map(|shape| shape.to_str_lossy().into_owned());
        let shapes: BTreeSet<_> = record.keys.iter().map(|key| shape(key)).chain(shapes).collect();
        for shape in shapes.into_iter().map(Some).chain([None]) {
            let id = fingerprint_of((source, rule, &shape)).to_le_bytes();
            let new =
                || Commands { source, rule: rule.map(Into::into), shape, wanted: 0, elsewhere: 0 };
            let commands = self.0.entry(&id, new);
            commands.wanted += u64::from(is_wanted);
            commands.elsewhere += u64::from(!is_wanted);
        }
    }

    /// Removes what belongs to other databases. Returns a notice if the log does not always tell.
    pub fn narrow(
        &self,
        findings: &mut HashMap<FindingKey, Finding>,
        filter: &Filter,
    ) -> Option<String> {
        let mut by_source = HashMap::<u64, Vec<&Commands>>::default();
        for (_, commands) in self.0.iter() {
            by_source.entry(commands.source).or_default().push(commands);
        }
        let mut unclear = 0;
        findings.retain(|_, finding| {
            if filter.dbs.is_empty()
                || finding.db.is_some()
                || reaches_every_db(spec_of(&finding.command))
            {
                return true;
            }
            let source = fingerprint_of((finding.command.as_str(), &finding.sender));
            let commands = by_source.get(&source).map_or(&[][..], Vec::as_slice);
            // A rule that checks with the server first leaves no verdict in the command's record.
            let [judged, all] = [Some(&*finding.rule), None].map(|rule| {
                count(commands, rule, finding.shape.as_deref())
                    .or_else(|| count(commands, rule, None))
            });
            match (judged, judged.or(all)) {
                (_, Some((0, _))) => return false,
                (_, Some((_, 0))) => {}
                (Some((wanted, _)), _) => finding.count = finding.count.min(wanted),
                (None, _) => unclear += 1,
            }
            true
        });
        (unclear > 0).then(|| {
            format!("The log does not tell the database of {} below.", counted(unclear, "finding"))
        })
    }
}

/// How many ran in the wanted databases, and how many elsewhere. Without a `rule`, any verdict
/// counts.
fn count(commands: &[&Commands], rule: Option<&str>, shape: Option<&str>) -> Option<(u64, u64)> {
    commands
        .iter()
        .filter(|commands| rule.is_none() || commands.rule.as_deref() == rule)
        .filter(|commands| match (shape, commands.shape.as_deref()) {
            (Some(folded), Some(shape)) => folds_to(shape, folded),
            (wanted, found) => wanted == found,
        })
        .map(|commands| (commands.wanted, commands.elsewhere))
        .reduce(|a, b| (a.0 + b.0, a.1 + b.1))
}

/// A finding's shape has `{id}` in a position that takes many different words.
fn folds_to(shape: &str, folded: &str) -> bool {
    let (shape, folded) = (shape.split([':', '/']), folded.split([':', '/']));
    shape.clone().count() == folded.clone().count()
        && shape.zip(folded).enumerate().all(|(at, (a, b))| a == b || (at > 0 && b == "{id}"))
}
