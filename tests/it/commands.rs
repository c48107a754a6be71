//! Compares the command table with what a real server says of its commands.

use redis::Value;
use respguard::command::{
    self, Access, CommandBuf, Described, Effect, Keys, LearnedCommands, Role,
};
use respguard::resp::Reply;

use crate::support::*;

/// Writes that leave no key's value changed in place, and so get no TTL.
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

/// The server's own descriptions stand in for a module's, under a name that the table lacks.
#[test]
fn a_learned_command_has_the_keys_and_access_of_its_description() {
    let server = Server::start(&[]);
    let mut cases = vec![("GET a", true), ("MSET a 1 b 2", true), ("SORT a STORE b", false)];
    if server.is_at_least(7, 0) {
        let more = ["ZUNIONSTORE to 2 a b", "ZDIFF 2 a b WITHSCORES", "XGROUP CREATE s g $"];
        cases.extend(more.map(|line| (line, true)));
    }
    for protocol in ["HELLO 2", "HELLO 3"] {
        let mut client = server.connect();
        client.call(protocol);
        for &(line, has_clear_keys) in &cases {
            let name = line.split(' ').next().unwrap().to_lowercase();
            let alias = format!("_{}", &name[1..]);
            let info = client.call(&format!("COMMAND INFO {name}")).replace('¶', "\r\n");
            let info = info.replace(&format!("\n{name}"), &format!("\n{alias}"));
            let learned = LearnedCommands::default();
            assert_eq!(
                learned.learn(alias.as_bytes(), &Reply::new(info.as_bytes())),
                Described::Learned
            );

            let mut known = CommandBuf::from_line(line);
            let mut aliased = CommandBuf::from_line(&format!("_{}", &line[1..]));
            let (known, found) = (known.command(), learned.get(aliased.command()).unwrap());
            assert_eq!(
                (&found.name()[1..], found.spec.access),
                (&known.name()[1..], known.spec.access)
            );
            assert_eq!(found.spec.role != Role::Unknown, has_clear_keys, "{line}");
            assert!(!has_clear_keys || found.keys().eq(known.keys()), "{line}");
        }
        let absent = client.send(&["COMMAND INFO nothing"]).frame().unwrap();
        let described = LearnedCommands::default().learn(b"nothing", &Reply::new(&absent));
        assert_eq!(described, Described::Absent);
    }
}

#[test]
fn a_learned_command_administers_or_deletes_if_its_description_says_so() {
    let server = Server::start(&[]);
    let mut client = server.connect();
    let mut learn = |name: &str| {
        let info = client.call(&format!("COMMAND INFO {name}")).replace('¶', "\r\n");
        let alias = "_".repeat(name.len());
        let info = info.replacen(&format!("\n{name}"), &format!("\n{alias}"), 1);
        let learned = LearnedCommands::default();
        learned.learn(alias.as_bytes(), &Reply::new(info.as_bytes()));
        learned.get(CommandBuf::from_line(&alias).command()).unwrap().spec
    };
    assert_eq!(learn("shutdown").access, Access::Admin);
    assert_eq!(learn("sadd").access, Access::Write);
    assert!(!learn("sadd").may_delete());
    // Key specifications came with Redis 7.
    assert_eq!(learn("smove").may_delete(), server.is_at_least(7, 0));
}
