//! What a client has set on its connection stays with it, and with it alone.

use super::harness::*;
use crate::support::*;

/// COUNT.CALLS answers how often its connection has sent it.
const MODULE: &str = r#"
static int (*reply)(void *, long long);
static unsigned long long (*client_id)(void *);
static long long calls[4096];
static int count(void *ctx, void **argv, int argc) { return reply(ctx, ++calls[client_id(ctx) % 4096]); }
int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
    int (*get)(const char *, void *) = *(void **)ctx;
    void (*name)(void *, const char *, int, int);
    int (*add)(void *, const char *, void *, const char *, int, int, int);
    get("RedisModule_SetModuleAttribs", &name);
    get("RedisModule_CreateCommand", &add);
    get("RedisModule_ReplyWithLongLong", &reply);
    get("RedisModule_GetClientId", &client_id);
    name(ctx, "count", 1, 1);
    return add(ctx, "COUNT.CALLS", count, "readonly fast", 1, 1, 1);
}
"#;

fn with_module(config: &str, scenario: fn(&Endpoint) -> String) -> String {
    on_both_routes(|route| {
        let server = Server::with_module(MODULE, &[]);
        scenario(&route.to(&server.address(), config, &[]))
    })
}

#[test]
fn state_that_a_learned_command_keeps_does_not_pass_to_the_next_client() {
    let visits = |app: &Endpoint| (0..3).flat_map(|_| app.visit(&["COUNT.CALLS k"; 2])).collect();
    assert_eq!(with_module("", visits), ":1¶:2¶".repeat(3));
}

#[test]
fn under_a_cap_a_client_keeps_the_state_of_a_learned_command() {
    let replies = with_module("[limits]\nupstream_connections = 4", |app| {
        let mut counter = app.client(&["COUNT.CALLS k"]);
        let _others = [(); 9].map(|()| app.client(&["PING"]));
        counter.call("COUNT.CALLS k")
    });
    assert_eq!(replies, ":2¶");
}

#[test]
fn a_busy_client_reads_its_own_writes_whichever_way_they_went() {
    let replies = twin(&[], "", |_, app| {
        let [mut client, _other] = app.busy_clients(&[], &["GET k", "DEL k"]);
        // Each goes out without waiting for the reply to the one before.
        let lines = ["SET k 1", "GET k", "GETSET k 2", "GET k", "INCR k", "GETDEL k", "EXISTS k"];
        lines.iter().for_each(|line| _ = client.send(&[line]));
        client.replies(lines.len()).concat()
    });
    assert_eq!(replies, "+OK¶$1¶1¶$1¶1¶$1¶2¶:3¶$1¶3¶:0¶");
}

#[test]
fn a_busy_clients_database_and_protocol_change_for_it_alone() {
    let replies = twin(&[], "", |_, app| {
        let [mut mover, mut other] = app.busy_clients(&[], &["SET k 0", "GET k"]);
        let changes: [&[&str]; 4] =
            [&["SELECT 1"], &["HELLO 3"], &["MULTI", "SELECT 0", "EXEC"], &["SELECT 1", "RESET"]];
        changes.map(|lines| {
            mover.pipeline(lines);
            mover.call("GET k") + &other.call("GET k")
        })
    });
    assert_eq!(replies, ["$-1¶$1¶0¶", "_¶$1¶0¶", "$1¶0¶$1¶0¶", "$1¶0¶$1¶0¶"]);
}

#[test]
fn a_busy_client_that_tracks_keys_is_told_of_changes_but_not_of_its_own() {
    let replies = twin(&[], "", |_, app| {
        let [mut tracker, mut other] = app.busy_clients(&["HELLO 3"], &["SET k 0", "GET k"]);
        for line in ["CLIENT TRACKING ON NOLOOP", "GET own", "SET own 1", "GET k"] {
            tracker.call(line);
        }
        [other.call("SET k 1"), tracker.reply(), other.call("GET k")]
    });
    assert_eq!(replies, ["+OK¶", ">2¶$10¶invalidate¶*1¶$1¶k¶", "$1¶1¶"]);
}

#[test]
fn a_busy_clients_watch_sees_a_write_of_another() {
    let exec = twin(&[], "", |_, app| {
        let [mut watcher, mut other] = app.busy_clients(&[], &["SET k 0", "GET k"]);
        watcher.call("WATCH k");
        watcher.call("GET k");
        other.call("SET k 1");
        ["MULTI", "SET k 2", "EXEC", "GET k"].map(|line| watcher.call(line))
    });
    assert_eq!(exec, ["+OK¶", "+QUEUED¶", "*-1¶", "$1¶1¶"]);
}

#[test]
fn a_busy_client_that_skips_replies_skips_only_its_own() {
    let replies = twin(&[], "", |_, app| {
        let [mut quiet, mut other] = app.busy_clients(&[], &["INCRBY n 0", "GET n"]);
        app.at_once(|| {
            quiet.send(&["CLIENT REPLY SKIP", "INCR own", "INCR own"]);
            other.send(&["INCR n"]);
        });
        [quiet.reply(), other.reply()]
    });
    assert_eq!(replies, [":2¶", ":1¶"]);
}

#[test]
fn flags_and_labels_that_reset_keeps_do_not_pass_to_the_next_client() {
    let settings = [
        "CLIENT NO-EVICT ON",
        "CLIENT NO-TOUCH ON",
        "CLIENT SETINFO LIB-NAME library",
        "CLIENT SETINFO LIB-VER 1.0",
        "CLIENT CAPA redirect",
    ];
    let seen = twin(&[], "", |_, app| {
        settings.map(|line| {
            app.visit(&[line]);
            let info = app.visit(&["CLIENT INFO"]).concat();
            let is_state = |field: &&str| {
                ["flags=", "lib-", "capa="].iter().any(|name| field.starts_with(name))
            };
            info.split_whitespace().filter(is_state).collect::<Vec<_>>().join(" ")
        })
    });
    assert!(seen.iter().all(|fields| fields.starts_with("flags=N") && *fields == seen[0]));
}
