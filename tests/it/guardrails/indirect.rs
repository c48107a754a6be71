//! Commands that reach a key or the server by another way than the plain one.

use std::fs;

use crate::support::*;

const READ_ONLY: &str =
    "[[rule]]\nid = 'read-only'\naction = 'block'\ncommand = '@write'\nmessage = 'No.'\n";
const SECRETS: &str =
    "[[rule]]\nid = 'secrets'\naction = 'block'\nkey = 'secret:*'\nmessage = 'No.'\n";

/// A module whose commands have the names, flags and keys of real ones, and answer OK.
const MODULE: &str = r#"
static int (*reply)(void *, const char *);
static int ok(void *ctx, void **argv, int argc) { return reply(ctx, "OK"); }
int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
    int (*get)(const char *, void *) = *(void **)ctx;
    void (*name)(void *, const char *, int, int);
    int (*add)(void *, const char *, void *, const char *, int, int, int);
    get("RedisModule_SetModuleAttribs", &name);
    get("RedisModule_CreateCommand", &add);
    get("RedisModule_ReplyWithSimpleString", &reply);
    name(ctx, "standin", 1, 1);
    return add(ctx, "JSON.GET", ok, "readonly", 1, 1, 1) || add(ctx, "JSON.SET", ok, "write", 1, 1, 1)
        || add(ctx, "JSON.MSET", ok, "write", 1, -1, 3) || add(ctx, "FT.DROP", ok, "write", 0, 0, 0)
        || add(ctx, "FT.DROPINDEX", ok, "write", 0, 0, 0) || add(ctx, "FT.CONFIG", ok, "", 0, 0, 0);
}
"#;

#[test]
fn a_script_cannot_reconfigure_a_cluster() {
    let cluster = Cluster::start(1, &[]);
    let proxy = Proxy::start(&cluster.nodes[0], "", &[]);
    let script = "return redis.call('CLUSTER','FLUSHSLOTS')";
    let refusal = proxy.call(&format!("EVAL \"{script}\" 0"));
    assert!(refusal.contains("calls CLUSTER FLUSHSLOTS, which acts on the whole"), "{refusal}");
    let sha = cluster.nodes[0].call(&format!("SCRIPT LOAD \"{script}\""));
    assert_verdicts(&proxy, "server-admin", &[(&format!("EVALSHA {} 0", payload(&sha)), true)]);
    assert!(cluster.nodes[0].call("CLUSTER INFO").contains("cluster_slots_assigned:16384"));
}

#[test]
fn the_default_rules_cover_debugging_functions_and_search() {
    let server = Server::with_module(MODULE, &[]);
    let proxy = Proxy::start(&server, "", &[]);
    let admin = [
        ("SCRIPT DEBUG SYNC", true),
        ("FUNCTION DELETE lib", true),
        ("FT.CONFIG SET TIMEOUT 0", true),
        ("FT.CONFIG GET TIMEOUT", false),
        ("CLUSTER MIGRATION STATUS ALL", false),
        ("SCRIPT FLUSH", false),
    ];
    assert_verdicts(&proxy, "server-admin", &admin);
    let drops = [
        ("FT.DROPINDEX idx DD", true),
        ("FT.DROP idx", true),
        ("EVAL \"redis.call('ft.drop','idx')\" 0", true),
        ("FT.DROPINDEX idx", false),
        ("FT.DROP idx KEEPDOCS", false),
    ];
    assert_verdicts(&proxy, "flush", &drops);
}

#[test]
fn changes_to_the_servers_state_are_writes() {
    let (_server, proxy) = start(&format!("{READ_ONLY}[audit]\npath = 'log'\nlevel = 'writes'\n"));
    let writes = ["SCRIPT FLUSH", "ACL LOG RESET", "CLIENT UNPAUSE", "CONFIG RESETSTAT", "BGSAVE"];
    assert_verdicts(&proxy, "read-only", &writes.map(|line| (line, true)));
    let others = [("ACL LOG \"reset\\x00\"", true), ("ACL LOG 5", false), ("SLOWLOG GET", false)];
    assert_verdicts(&proxy, "read-only", &others);

    proxy.reload("[audit]\npath = 'log'\nlevel = 'writes'\n");
    proxy.connect().pipeline(&writes);
    eventually("each is audited again", || {
        let log = fs::read_to_string(proxy.path("log")).unwrap();
        let passed = || log.lines().filter(|line| !line.contains("read-only"));
        writes.iter().all(|name| passed().any(|line| line.contains(name)))
    });
}

#[test]
fn a_rule_by_key_follows_sort_patterns_and_scripts() {
    let (_server, proxy) = start(SECRETS);
    let lines = [
        ("SORT l GET secret:*", true),
        ("SORT l BY sec*->field", true),
        ("SORT l ALPHA GET # GET *", true),
        ("EVAL \"return redis.call('get','secret:1')\" 0", true),
        ("EVAL \"return redis.call('get',ARGV[1])\" 0 secret:1", true),
        ("EVAL \"return redis.call('SORT',KEYS[1],'GET','secret:*')\" 1 l", true),
        ("EVAL \"return redis.call('sort',KEYS[1],'ALPHA','BY',ARGV[1]..'*')\" 1 l sec", true),
        (
            "EVAL \"return redis.call('SORT',KEYS[1],unpack(ARGV))\" 1 l LIMIT 0 9 ALPHA GET secret:*",
            true,
        ),
        ("EVAL \"return redis.call(unpack(ARGV))\" 0 SORT l GET secret:*", true),
        ("EVAL \"return redis.call('SORT',KEYS[1],'GET',redis.call('GET','p'))\" 1 l", true),
        ("EVAL \"return redis.call('del',unpack(ARGV))\" 0 a secret:1", true),
        (
            "EVAL \"return redis.call('SORT',KEYS[1],'BY','nosort','GET',ARGV[1])\" 1 l user:*",
            false,
        ),
        ("SORT l BY nosort GET user:*", false),
        ("EVAL \"return redis.call('set','a',ARGV[1])\" 0 secret:1", false),
    ];
    assert_verdicts(&proxy, "secrets", &lines);
}

#[test]
fn the_delete_class_covers_every_way_to_lose_a_key() {
    let (_server, proxy) = start(
        "[[rule]]\nid = 'keep'\naction = 'block'\ncommand = '@delete'\nmessage = 'No.'\n\
         [[allow]]\nrule = 'keep'\ncommand = '@delete'\nkey = 'cache:*'\nreason = 'a cache'\n",
    );
    let lines = [
        ("UNLINK a", true),
        ("DEL cache:a a", true),
        ("RENAME a b", true),
        ("COPY a b REPLACE", true),
        ("RESTORE a 0 payload REPLACE", true),
        ("EVAL \"redis.call('copy',KEYS[1],KEYS[2],'REPLACE')\" 2 a b", true),
        ("COPY a b", false),
        ("HDEL h f", true),
        ("SET a 1 PXAT 1", true),
        ("EVAL \"redis.call('del',KEYS[1])\" 1 a", true),
        ("DEL cache:a", false),
        ("SET a 1 EX 5", false),
        ("EVAL \"redis.call('incr',KEYS[1])\" 1 a", false),
    ];
    assert_verdicts(&proxy, "keep", &lines);
}

#[test]
fn a_modules_commands_are_judged_like_any_other() {
    let server = Server::with_module(MODULE, &[]);
    let proxy = Proxy::start(&server, READ_ONLY, &["--audit", "log"]);
    assert_eq!(proxy.call("JSON.GET user:1"), "+OK¶");
    assert!(proxy.call("json.set user:1 $ 1").contains("JSON.SET is not allowed here"));

    proxy.reload(SECRETS);
    let lines = [("JSON.MSET a $ 1 secret:1 $ 1", true), ("JSON.SET a $ secret:1", false)];
    assert_verdicts(&proxy, "secrets", &lines);

    proxy.reload(
        "[[rule]]\nid = 'names'\naction = 'block'\nkey_must_match = 'app:*'\nmessage = 'No.'\n\
         [[allow]]\nrule = 'names'\nkey = 'old:*'\nreason = 'not moved yet'\n",
    );
    let lines =
        [("JSON.SET x $ 1", true), ("JSON.SET app:7 $ 1", false), ("JSON.SET old:1 $ 1", false)];
    assert_verdicts(&proxy, "names", &lines);
    eventually("the key is audited", || {
        fs::read_to_string(proxy.path("log")).unwrap().contains(r#""keys":["app:7"]"#)
    });
}

#[test]
fn a_user_who_may_not_ask_about_a_command_gets_the_strict_verdict_and_affects_nobody() {
    let server = Server::with_module(MODULE, &["user limited on >pw ~* +@all -command"]);
    let by_name =
        "[[rule]]\nid = 'no-set'\naction = 'block'\ncommand = 'JSON.SET'\nmessage = 'No.'\n";
    let proxy = Proxy::start(&server, &[SECRETS, by_name].concat(), &[]);
    let mut limited = proxy.connect();
    limited.call("AUTH limited pw");
    assert!(limited.call("JSON.MSET a $ 1 secret:1 $ 1").contains("respguard[secrets]"));
    assert!(limited.call("JSON.SET a $ 1").contains("JSON.SET is not allowed here"));
    assert!(limited.call("EVAL \"redis.call('json.set','a','$',1)\" 0").contains("calls JSON.SET"));
    assert_eq!(proxy.call("JSON.MSET a $ secret:1"), "+OK¶");
}

#[test]
fn a_renamed_command_is_judged_as_the_original() {
    needs_all_rights();
    let renames = ["rename-command FLUSHALL wipe", "rename-command SYNC copy-all"];
    let server = Server::start(&[&renames[..], &["rename-command CONFIG settings"]].concat());
    let proxy = Proxy::start(&server, "", &[]);
    assert_verdicts(&proxy, "flush", &[("wipe", true)]);
    let lines = [("copy-all", true), ("settings SET save ''", true), ("settings GET save", false)];
    assert_verdicts(&proxy, "server-admin", &lines);
}

/// Checks for each command whether `rule` refuses it.
#[track_caller]
fn assert_verdicts(proxy: &Proxy, rule: &str, lines: &[(&str, bool)]) {
    for &(line, is_refused) in lines {
        let reply = proxy.call(line);
        assert_eq!(reply.contains(&format!("respguard[{rule}]")), is_refused, "{line}: {reply}");
    }
}
