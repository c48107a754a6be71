//! Ranks the senders and commands of a log by the server's time, with the dashboard's estimates.

use std::time::{Duration, UNIX_EPOCH};

use super::{
    Totals,
    counts::{self, of_ranking, top},
    input::AuditRecord,
};
use crate::{
    command::Spec,
    guard::{Action, ShapeFolder, fingerprint_of},
    observe::{
        Sender,
        traffic::{CostModel, Ranking, SentCommand, Work},
    },
};

/// The weights are microseconds.
pub struct ServerTimeTally {
    model: CostModel,
    senders: Ranking<Sender>,
    commands: Ranking<SentCommand>,
    micros: f64,
}

impl ServerTimeTally {
    pub fn new() -> Self {
        let (senders, commands) = (counts::large(), counts::large());
        Self { model: CostModel::default(), senders, commands, micros: 0.0 }
    }

    /// `shape` is that of the first key.
    pub fn add(
        &mut self,
        record: &AuditRecord,
        spec: &'static Spec,
        sender: &Sender,
        shape: Option<&str>,
    ) {
        // A capture has no timing, and a refused command never reaches the server.
        let Some(us) = record.us.filter(|_| record.rule_that(Action::Block).is_none()) else {
            return;
        };
        let is_timed = record.rule_that(Action::Delay).is_none() && record.size_out > 0;
        let server = fingerprint_of((record.log_id(), &sender.endpoint));
        let id = fingerprint_of((sender.app_id(), record.command(), shape));
        let work = Work {
            spec,
            bytes: record.size_in.saturating_add(record.size_out),
            latency: is_timed.then(|| Duration::from_micros(us)),
            ended: record.time().duration_since(UNIX_EPOCH).unwrap_or_default(),
            weight: 1.0,
            server,
            kind: fingerprint_of((server, id)),
        };
        let micros = self.model.estimate(&work).seconds() * 1e6;
        self.micros += micros;
        self.senders.add_sender(sender, micros);
        let new = || SentCommand {
            sender: sender.clone(),
            command: record.command().into(),
            shape: shape.map(Into::into),
        };
        self.commands.add(id, micros, new).sender.keep_common(sender);
    }

    pub fn finish(mut self, totals: &mut Totals, folder: &ShapeFolder) {
        let refold = |sent: &mut SentCommand| {
            sent.shape = sent.shape.as_deref().map(|shape| folder.refold(shape));
            fingerprint_of((sent.sender.app_id(), &sent.command, &sent.shape))
        };
        self.commands.regroup(refold, |known, other| known.sender.keep_common(&other.sender));
        let describe = |SentCommand { sender, command, shape }: &SentCommand| {
            let shape = String::from_iter(shape.iter().map(|shape| format!(" {shape}")));
            format!("{command}{shape} by {sender}")
        };
        totals.server_micros = self.micros.round() as u64;
        (totals.clients_by_server_micros, totals.distinct.timed_clients) =
            top(of_ranking(&self.senders, Sender::to_string));
        (totals.commands_by_server_micros, totals.distinct.timed_commands) =
            top(of_ranking(&self.commands, describe));
    }
}
