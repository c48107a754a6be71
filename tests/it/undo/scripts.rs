//! Copies of the keys that scripts and functions delete.

use super::{UNDO, named, restore_from};
use crate::support::*;

const UNLOCK: &str =
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0";

#[test]
fn a_key_that_a_script_declares_is_given_or_names_is_copied() {
    needs_all_rights();
    let (server, proxy) = start(UNDO);
    server.call("MSET s:0 v s:1 v s:2 v s:3 v s:4 v s:5 v s:6 v s:7 v s:read v");
    let mut job = named(&proxy, "job");
    let sha = job.call("SCRIPT LOAD \"return redis.call('del', unpack(KEYS))\"");
    job.pipeline(&[
        "EVAL \"redis.call('get', KEYS[1]) redis.call('del', KEYS[2])\" 2 s:read s:0",
        "EVAL \"redis.call('unlink', ARGV[1], 's:2')\" 0 s:1",
        "EVAL \"for _, id in ipairs(ARGV) do redis.call('del', 's:' .. id) end\" 0 3 4",
        "EVAL \"redis.call('pexpire', KEYS[1], ARGV[1])\" 1 s:5 0",
        "MULTI",
        &format!("EVALSHA {} 1 s:6", payload(&sha)),
        "EXEC",
    ]);
    if server.is_at_least(7, 0) {
        let function =
            "redis.register_function('drop', function(keys) redis.call('del', keys[1]) end)";
        job.pipeline(&[
            &format!("FUNCTION LOAD \"#!lua name=l\\n{function}\""),
            "FCALL drop 1 s:7",
        ]);
    } else {
        job.call("DEL s:7");
    }
    assert_eq!(server.call("DBSIZE"), ":1¶");
    restore_from(&[&proxy], &server, "--apply").says(0, &["Restored 8 keys"]).omits("left alone");
    assert_eq!(server.call("DBSIZE"), ":9¶");
}

#[test]
fn a_script_that_the_proxy_cannot_read_counts_as_deleting_its_declared_keys() {
    let (server, proxy) = start(UNDO);
    server.call("SET s:k v");
    let sha = server.call("SCRIPT LOAD \"return loadstring(ARGV[1])()\"");
    let call = format!("EVALSHA {} 1 s:k \"return redis.call('del', KEYS[1])\"", payload(&sha));
    assert_eq!(proxy.call(&call), ":1¶");
    restore_from(&[&proxy], &server, "--since 1m")
        .says(1, &["restore  s:k", "only its declared keys"]);
}

#[test]
fn scripts_that_change_nothing_or_only_other_keys_do_not_fill_the_store() {
    let (server, proxy) = start(UNDO);
    server.call("MSET s:lock mine lock mine");
    let (mut client, started) = (proxy.connect(), std::time::Instant::now());
    let queue = "redis.call('del', ARGV[1] .. redis.call('incr', KEYS[1]))";
    client.pipeline(&[
        format!("EVAL \"{UNLOCK}\" 1 lock mine"),
        format!("EVAL \"{queue}\" 1 s:n q:"),
    ]);
    client.call(&format!("EVALSHA {} 1 s:lock", "a".repeat(40)));
    assert_eq!(server.calls("dump"), 0);

    client.pipeline(&vec![format!("EVAL \"{UNLOCK}\" 1 s:lock theirs"); 100]);
    server.call("SET s:lock next");
    assert_eq!(client.call(&format!("EVAL \"{UNLOCK}\" 1 s:lock next")), ":1¶");
    let files = respguard::undo::files_in(&proxy.path("undo")).unwrap();
    let bytes: u64 = files.iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(bytes < 200 * (started.elapsed().as_secs() / 10 + 3), "{bytes}");
    server.call("SET s:lock next");
    restore_from(&[&proxy], &server, "--db 0").says(0, &["now the same"]);
}

#[test]
fn a_script_whose_copy_cannot_be_made_is_refused() {
    let (server, proxy) = start(UNDO);
    server.call("SETRANGE s:big 99999 x");
    let script = "redis.call('del', KEYS[1], 's:' .. math.random())";
    let reply = proxy.call(&format!("EVAL \"{script}\" 1 s:big"));
    assert!(reply.starts_with("-ERR respguard[undo]") && reply.contains("max_key"), "{reply}");
    assert_eq!(server.call("EXISTS s:big"), ":1¶");
    restore_from(&[&proxy], &server, "--db 0").says(0, &["No copy passes"]);
}

#[test]
fn names_that_a_script_reads_from_the_server_leave_a_gap_unless_it_runs_a_queue() {
    let (server, proxy) = start(UNDO);
    let script =
        "for _, key in ipairs(redis.call('smembers', KEYS[1])) do redis.call('del', key) end";
    for (client, keys, code) in [
        ("queue", "3 bull:mail:done bull:mail:wait bull:mail:meta", 0),
        ("list", "1 job:doomed", 1),
        ("user", "3 user:1:sessions user:1:cart user:1:name", 1),
    ] {
        named(&proxy, client).call(&format!("EVAL \"{script}\" {keys}"));
        restore_from(&[&proxy], &server, &format!("--client {client}")).says(code, &[]);
    }
}
