//! Faults come one at a time, at a moment when clients are active.

use std::time::Duration;

use super::{Alarm, World};
use crate::{
    model::{Access, User},
    scenario::{Fault, pick},
    twin::Sent,
};

impl World<'_> {
    pub(super) fn plan_fault(&mut self) {
        self.turns_to_fault = Some(
            self.network.rng.usize(1..self.scenario.pipelines * self.scenario.clients.0 * 3 / 4),
        );
    }

    pub(super) fn count_turn(&mut self) {
        self.turns_to_fault = self.turns_to_fault.map(|turns| turns - 1);
        if self.turns_to_fault.take_if(|turns| *turns == 0).is_some() && !self.faults.is_empty() {
            self.promised += 1;
            let delay = Duration::from_micros(self.network.rng.u64(..400));
            self.network.set_alarm(delay, Alarm::BeginFault);
        }
    }

    pub(super) fn begin_fault(&mut self) {
        let fault = self.faults.pop().unwrap();
        let (network, conditions) = (&mut self.network, &mut self.conditions);
        let millis = match fault {
            Fault::KillConnection
            | Fault::KillLane
            | Fault::KillUser
            | Fault::ChangePassword
            | Fault::RequirePassword => 1,
            Fault::StallConnection | Fault::StallServer => pick(&mut network.rng, &[20, 200, 600]),
            Fault::PauseWrites | Fault::PauseAll => {
                pick(&mut network.rng, &[20, 300, 2000, 2000, 7000])
            }
            Fault::Busy => pick(&mut network.rng, &[1, 5, 300]),
            _ => pick(&mut network.rng, &[2, 30, 300, 2000]),
        };
        let (time, end) =
            (Duration::from_millis(millis), network.now + Duration::from_millis(millis));
        network.note(format_args!("FAULT {fault:?} for {time:?}"));
        network.set_alarm(time, Alarm::EndFault(fault));
        conditions.has_stalled |= matches!(
            fault,
            Fault::PauseWrites | Fault::PauseAll | Fault::StallConnection | Fault::StallServer
        );
        let open = Vec::from_iter(network.server.open());
        let lanes = Vec::from_iter(open.iter().copied().filter(|&at| network.is_lane(at)));
        let prefers_lane =
            fault == Fault::KillLane || (fault == Fault::StallConnection && network.rng.bool());
        let victim =
            network.rng.choice(if prefers_lane && !lanes.is_empty() { &lanes } else { &open });
        match (fault, victim) {
            (Fault::KillConnection | Fault::KillLane, Some(at)) => {
                network.operate(&format!("CLIENT KILL ID {}", network.server.first_id + at))
            }
            (Fault::StallConnection, Some(&at)) if network.rng.bool() => {
                network.delay_replies(at, time)
            }
            (Fault::StallConnection, Some(&at)) => network.stall_connection(at, time),
            (Fault::KillConnection | Fault::KillLane | Fault::StallConnection, None) => {}
            (Fault::StallServer, _) => {
                open.iter().for_each(|&at| network.stall_connection(at, time))
            }
            (Fault::KillUser, _) => {
                network.operate(&format!("CLIENT KILL USER {}", self.scenario.usual.user.name()))
            }
            (Fault::Restart | Fault::RefuseConnections, _) => {
                network.refuses_connections = true;
                conditions.unreachable.hold_until(end);
                if fault == Fault::Restart {
                    network.operate("CLIENT KILL TYPE normal");
                    self.blame_replay(|_| true);
                }
            }
            (Fault::FillServer, _) => {
                network.operate(&format!("CONFIG SET maxclients {}", open.len().max(1)));
                conditions.unreachable.hold_until(end);
            }
            (Fault::PauseWrites | Fault::PauseAll, _) => {
                let kind = if fault == Fault::PauseAll { "ALL" } else { "WRITE" };
                network.operate(&format!("CLIENT PAUSE {millis} {kind}"));
                conditions.paused.hold_until(end);
                self.ledger.paused_at = network.now;
            }
            (Fault::Busy, _) => {
                network.server.is_busy = true;
                conditions.busy.hold_until(end);
            }
            (Fault::ChangePassword, _) => {
                let password = format!("word-{}", conditions.app_passwords.len());
                network.operate(&format!("ACL SETUSER app resetpass >{password}"));
                conditions.app_passwords.push((network.now, password));
                self.blame_replay(|line| line.contains("AUTH app"));
            }
            (Fault::RequirePassword, _) => self.require_password(),
            (Fault::LagReplicas, _) => {
                network.server.lags_at = Some(network.server.keyspace.offset)
            }
            (Fault::FillDisk, _) => {
                network.is_disk_full = true;
                conditions.disk_full.hold_until(end);
            }
        }
        self.invite(time);
    }

    /// A client that has had no reply yet might be let in or not, so then nothing changes. A known
    /// limit: under a cap, the same holds until one of its plain commands has been answered.
    fn require_password(&mut self) {
        let has_run = |sent: &Sent| sent.is_plain() && !self.conditions.busy.reaches(sent.at);
        let is_telling = |sent: &Sent| !self.conditions.is_capped || has_run(sent);
        let is_certain = self.clients.iter().all(|it| it.twin.confirmed().iter().any(is_telling));
        if is_certain && self.network.server.setup.access == Access::Open {
            let password = User::Default.first_password();
            self.network.operate(&format!("CONFIG SET requirepass {password}"));
            self.conditions.has_gained_password = true;
            self.blame_replay(|_| true);
        }
    }

    pub(super) fn end_fault(&mut self, fault: Fault) {
        self.network.note(format_args!("FAULT {fault:?} is over"));
        match fault {
            Fault::PauseWrites | Fault::PauseAll => {
                self.note_abandoned_commands();
                self.network.operate("CLIENT UNPAUSE");
            }
            Fault::FillServer => self.network.operate("CONFIG SET maxclients 10000"),
            _ => {}
        }
        (self.network.refuses_connections, self.network.is_disk_full) = (false, false);
        self.network.with_server(|server| {
            (server.is_busy, server.lags_at) = (false, None);
            server.tick();
        });
        self.promised -= 1;
        self.plan_fault();
    }
}
