//! Holds the command table against what a real server says of its commands.

use redis::Value;
use respguard::command::{self, Access, Effect, Keys, Role};

use crate::support::*;

/// Writes that leave no key's value changed in place, and so start no clock.
const WITHOUT_EFFECT: &str = "FLUSHALL, FLUSHDB, SWAPDB, CLUSTER FLUSHSLOT, TRIMSLOTS, MIGRATE, PFDEBUG, \
    FUNCTION LOAD, FUNCTION DELETE, FUNCTION FLUSH, FUNCTION RESTORE, \
    HGETEX, HEXPIRE, HPEXPIRE, HEXPIREAT, HPEXPIREAT, HPERSIST, \
    XREADGROUP, XACK, XNACK, XCLAIM, XAUTOCLAIM, XIDMPRECORD, \
    XGROUP CREATECONSUMER, XGROUP DELCONSUMER, XGROUP DESTROY, XGROUP SETID";

#[test]
fn every_command_of_the_server_is_classified() {
    let server = Server::start(&[]);
    let client = redis::Client::open(format!("redis://{}", server.address())).unwrap();
    let mut entries: Vec<Vec<Value>> =
        redis::cmd("COMMAND").query(&mut client.get_connection().unwrap()).unwrap();
    let (mut faults, mut checked) = (Vec::new(), 0);
    while let Some(entry) = entries.pop() {
        let (name, _, flags, first, last, step): (String, i64, Vec<String>, u8, i8, u8) =
            redis::from_redis_value(Value::Array(entry[..6].to_vec())).unwrap();
        entries.extend(
            entry.get(9).map_or(Vec::new(), |subcommands| {
                redis::from_redis_value_ref(subcommands).unwrap()
            }),
        );
        let has = |flag: &str| flags.iter().any(|found| found == flag);
        let fault = match command::find(&name) {
            None if name.ends_with("|help") || ["post", "host:"].contains(&&*name) => continue,
            None => "is not in the table",
            Some(spec) if spec.role == Role::Container => continue,
            Some(spec) if has("write") && !matches!(spec.access, Access::Write | Access::Admin) => {
                "writes"
            }
            Some(spec)
                if has("write")
                    && spec.effect == Effect::None
                    && !WITHOUT_EFFECT.split(", ").any(|known| known == spec.name) =>
            {
                "has no effect on expiry"
            }
            Some(spec) if has("readonly") && first > 0 && spec.access == Access::Write => {
                "only reads"
            }
            Some(spec)
                if has("blocking")
                    && !matches!(spec.role, Role::Blocking | Role::StreamRead | Role::Wait) =>
            {
                "blocks"
            }
            Some(spec)
                if has("movablekeys")
                    || has("pubsub")
                    || matches!(spec.name, "CLUSTERSCAN" | "KEYS") =>
            {
                continue;
            }
            Some(spec)
                if spec.keys
                    != if first == 0 { Keys::None } else { Keys::Range { first, last, step } } =>
            {
                "has other keys"
            }
            Some(_) => {
                checked += 1;
                continue;
            }
        };
        faults.push(format!("{name} {fault}"));
    }
    assert_eq!(faults, [""; 0]);
    assert!(checked > 150);
}
