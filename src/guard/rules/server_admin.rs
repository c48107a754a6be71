use crate::{
    command::{Access, Command, Spec},
    guard::*,
};

pub static RULE: Rule = Rule {
    id: "server-admin",
    default: Action::Block,
    actions: &[Action::Warn, Action::Block],
    summary: "Commands that stop, reconfigure, copy or replace the server",
    harm: "One such command from an app takes the server, its data or its clients away from everybody.",
    fix: "Run it on the server itself, or add an [[allow]] entry for the user who administers it.",
    details: "\
It covers SHUTDOWN, DEBUG, SAVE, CONFIG SET and REWRITE, REPLICAOF, FAILOVER, SYNC, PSYNC, TRIMSLOTS, BACKUP, \
MODULE LOAD and UNLOAD, CLIENT PAUSE and KILL, changes to ACLs and to the cluster, SCRIPT DEBUG, \
FT.CONFIG SET, and FUNCTION DELETE, FLUSH and RESTORE, also when a script calls them. So it does any other command that the \
server flags as `admin`, such as a module's. Reads such as INFO, CONFIG GET and CLIENT LIST pass, and so does \
`CONFIG SET notify-keyspace-events`, which Spring Session needs.",
    example_config: "",
    bad: "CONFIG SET maxmemory 0",
    good: "CONFIG GET maxmemory",
    settings: &[],
    build: |_| Box::new(ServerAdmin),
};

struct ServerAdmin;

impl Check for ServerAdmin {
    fn triggers(&self, spec: &Spec) -> Vec<Trigger> {
        // A command that the server has renamed may be outside the table.
        Trigger::Call.only_if(spec.access == Access::Admin || spec.is_outside_table())
    }

    fn call(&self, cx: &mut RuleContext, call: &Call) {
        let is_harmless =
            || call.command().is_some_and(|command| only_sets_notifications(&command));
        if call.spec.access == Access::Admin && !is_harmless() {
            cx.flag_call(call, None, format_args!("{call} acts on the whole server"));
        }
    }

    fn may_refuse(&self, script: &Script) -> bool {
        script.may_call(|spec| spec.access == Access::Admin)
    }
}

fn only_sets_notifications(command: &Command) -> bool {
    let mut parameters = command.args().skip(2).step_by(2);
    command.name() == "CONFIG SET"
        && parameters.all(|name| name.eq_ignore_ascii_case(b"notify-keyspace-events"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::testing::Harness;

    #[test]
    fn changes_are_stopped_and_reads_are_not() {
        let mut harness = Harness::of(&RULE, Action::Block);
        for line in [
            "shutdown nosave",
            "ACL SETUSER x",
            "cluster reset",
            "CLUSTER MIGRATION CANCEL ALL",
            "EVAL redis.call('CLUSTER','FLUSHSLOTS') 0",
            "EVAL redis.call(ARGV[1],ARGV[2]) 0 cluster bumpepoch",
            "EVAL redis.call('cluster',ARGV[1]) 0 bumpepoch",
            "BACKUP CLEANUP",
            "SCRIPT DEBUG SYNC",
            "FUNCTION DELETE library",
            "FT.CONFIG SET TIMEOUT 0",
            "CONFIG SET notify-keyspace-events Ex dir /",
        ] {
            assert!(harness.flags(line), "{line}");
        }
        for line in [
            "INFO",
            "CLIENT LIST",
            "ACL WHOAMI",
            "BACKUP STATUS",
            "EVAL redis.call('cluster',ARGV[1]) 0 info",
            "CLUSTER SLOTS",
            "cluster migration status all",
            "EVAL redis.call('CLUSTER','KEYSLOT','k') 0",
            "FT.CONFIG GET *",
            "config set notify-keyspace-events Egx",
        ] {
            assert!(!harness.flags(line), "{line}");
        }
    }
}
