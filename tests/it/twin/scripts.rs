//! A script's SHA means the same through every proxy, and after a restart.

use super::harness::*;
use crate::support::*;

/// It is refused when its argument is `*`.
const SWEEP: &str =
    "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end return 1";
const HARMLESS: &str = "return redis.call('INCR', KEYS[1])";

fn sha(script: &str) -> String {
    redis::Script::new(script).get_hash().to_owned()
}

/// Calls a script as redis-py's `register_script` does: by its SHA, and loads it when told to.
fn call(app: &Endpoint, script: &str, args: &str) -> String {
    let (mut client, line) = (app.connect(), format!("EVALSHA {} {args}", sha(script)));
    let reply = client.call(&line);
    if code(&reply) != "-NOSCRIPT" {
        return reply;
    }
    client.call(&format!("SCRIPT LOAD \"{script}\""));
    client.call(&line)
}

/// A refusal has no twin on a direct connection.
#[test]
fn what_one_proxy_refuses_is_refused_by_the_next_and_after_a_restart() {
    needs_all_rights();
    let ways_into_the_cache =
        [format!("SCRIPT LOAD \"{SWEEP}\""), format!("EVAL \"{SWEEP}\" 0 none:*")];
    for line in ways_into_the_cache {
        let server = Server::start(&[]);
        server.call("MSET a 1 b 2");
        let mut first = Route::Proxied.to(&server.address(), "", &[]);
        first.client(&[&line]);
        let mut replies = vec![call(&first, SWEEP, "0 *"), call(&first.another(), SWEEP, "0 *")];
        first.restart();
        replies.push(call(&first, SWEEP, "0 *"));
        assert_eq!(server.call("DBSIZE"), ":2¶", "{line}: {replies:?}");
        assert!(replies.iter().all(|reply| reply.starts_with("-NOPERM respguard[")), "{replies:?}");
    }
}

#[test]
fn a_transaction_cannot_flush_a_marker_and_load_its_script() {
    needs_all_rights();
    let server = Server::start(&[]);
    server.call("MSET a 1 b 2");
    let first = Route::Proxied.to(&server.address(), "", &[]);
    let mut client = first.client(&["MULTI", "SCRIPT FLUSH"]);
    client.call(&format!("SCRIPT LOAD \"{SWEEP}\""));
    assert_eq!(code(&client.call("EXEC")), "-EXECABORT");
    assert!(call(&first.another(), SWEEP, "0 *").starts_with("-NOPERM respguard["));
    assert_eq!(server.call("DBSIZE"), ":2¶");
}

#[test]
fn a_script_that_other_arguments_would_get_refused_runs_through_any_proxy() {
    needs_all_rights();
    let replies = twin(&[], "", |server, app| {
        [&*app, &app.another()].map(|app| {
            server.call("MSET old:1 1 kept 1");
            call(app, SWEEP, "0 old:*") + &server.call("DBSIZE")
        })
    });
    assert_eq!(replies, [":1¶:1¶"; 2]);
}

#[test]
fn script_exists_says_whether_evalsha_will_find_the_script() {
    let agreements = twin(&[], "", |server, app| {
        let scripts = [(SWEEP, "0 none:*"), (HARMLESS, "1 n")];
        let agrees = |app: &Endpoint| {
            let mut client = app.connect();
            let exist = client.call(&format!("SCRIPT EXISTS {} {}", sha(SWEEP), sha(HARMLESS)));
            let found = scripts.map(|(script, args)| {
                let reply = client.call(&format!("EVALSHA {} {args}", sha(script)));
                u8::from(code(&reply) != "-NOSCRIPT")
            });
            exist == format!("*2¶:{}¶:{}¶", found[0], found[1])
        };
        let before = agrees(app);
        scripts.iter().for_each(|(script, args)| _ = call(app, script, args));
        let loaded = [agrees(app), agrees(&app.another())];
        server.call("SCRIPT FLUSH");
        [before, loaded[0], loaded[1], agrees(app)]
    });
    assert_eq!(agreements, [true; 4]);
}

#[test]
fn a_harmless_script_that_was_loaded_once_keeps_working() {
    let replies = twin(&[], "", |_, app| {
        app.client(&[&format!("SCRIPT LOAD \"{HARMLESS}\"")]);
        let sha = sha(HARMLESS);
        let lines = [&*format!("SCRIPT EXISTS {sha}"), &*format!("EVALSHA {sha} 1 n")];
        let second = app.another().visit(&lines).concat();
        let queued = app.another().visit(&["MULTI", lines[1], "EXEC"]).concat();
        app.restart();
        [second, queued, app.visit(&lines).concat()]
    });
    assert_eq!(replies, ["*1¶:1¶:1¶", "+OK¶+QUEUED¶*1¶:2¶", "*1¶:1¶:3¶"]);
}
