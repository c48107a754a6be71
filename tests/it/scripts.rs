//! Lua and functions, through the proxy.

use crate::support::*;

const WIPE: &str = "\"local run = redis.call return run('flush' .. 'all')\"";
const LIBRARY: &str = r##""#!lua name=tools\nredis.register_function('Wipe', function() return redis.call('FLUSHALL') end)\nredis.register_function('hello', function() return 1 end)""##;

fn is_refused(reply: &str) -> bool {
    reply.starts_with("-NOPERM respguard[flush]: line ")
}

fn load(wire: &mut Wire, script: &str) -> String {
    wire.call(&format!("SCRIPT LOAD {script}")).split('¶').nth(1).unwrap().to_owned()
}

#[test]
fn a_script_is_judged_by_the_policy_and_client_of_the_moment() {
    needs_all_rights();
    let (server, proxy) =
        start("[[allow]]\nrule = 'flush'\nclient = 'janitor'\nreason = 'nightly'");
    assert!(
        is_refused(&proxy.call(&format!("EVAL {WIPE} 0")))
            && is_refused(&proxy.call(&format!("SCRIPT LOAD {WIPE}")))
    );
    let mut janitor = proxy.connect();
    janitor.call("CLIENT SETNAME janitor");
    let call = format!("EVALSHA {} 0", load(&mut janitor, WIPE).to_uppercase());
    assert!(is_refused(&proxy.call(&call)));
    assert_eq!(server.calls("flushall"), 0);
    assert_eq!(janitor.call(&call), "+OK¶");
    proxy.reload("mode = 'enforce'");
    assert!(is_refused(&janitor.call(&call)));
}

#[test]
fn a_name_that_comes_from_an_argument_is_judged_on_each_call() {
    let (_server, proxy) = start("");
    let mut client = proxy.connect();
    let sha = load(&mut client, "\"return redis.call(unpack(ARGV))\"");
    assert_eq!(client.call(&format!("EVALSHA {sha} 0 ECHO flushall")), "$8¶flushall¶");
    assert!(is_refused(&client.call(&format!("EVALSHA {sha} 1 k flushdb"))));
}

#[test]
fn an_unbounded_loop_runs_and_is_reported_with_its_line() {
    let (_server, proxy) = start("");
    assert_eq!(proxy.call(r#"EVAL "local n = 0\nwhile redis.call('LPOP', KEYS[1]) do n = n + 1 end\nreturn n" 1 q"#), ":0¶");
    assert!(proxy.finding("unbounded-script").contains("line 2 of script "));
}

#[test]
fn an_unseen_script_is_read_back_or_reported_once_and_noscript_is_never_faked() {
    let (server, proxy) = start("");
    let missing = format!("EVALSHA {} 0", "0".repeat(40));
    assert_eq!(proxy.call(&missing), server.call(&missing));
    assert!(proxy.findings().is_empty());
    for number in 1..=3 {
        let sha = load(&mut server.connect(), &format!("\"return {number}\""));
        assert_eq!(proxy.call(&format!("EVALSHA {sha} 0")), format!(":{number}¶"));
    }
    if server.info("server_name") == "valkey" {
        assert!(is_refused(
            &proxy.call(&format!("EVALSHA {} 0", load(&mut server.connect(), WIPE)))
        ));
    } else {
        assert!(proxy.finding("unchecked-script").contains("has not passed through"));
    }
    assert_eq!(proxy.findings().len(), 1);
}

#[test]
fn each_function_of_a_library_has_its_own_verdict() {
    let (server, proxy) = start("");
    assert!(is_refused(&proxy.call(&format!("FUNCTION LOAD {LIBRARY}"))));
    if !server.is_at_least(7, 0) {
        return assert!(proxy.call("FCALL hello 0").starts_with("-ERR unknown command"));
    }
    server.call(&format!("FUNCTION LOAD {LIBRARY}"));
    let mut client = proxy.connect();
    assert!(is_refused(&client.call("FCALL wIPE 0")));
    assert_eq!(client.call("FCALL hello 0"), ":1¶");
    let mended = format!("FUNCTION LOAD REPLACE {}", LIBRARY.replace("FLUSHALL", "PING"));
    assert_eq!(client.pipeline(&[&mended, "FCALL wipe 0"])[1], "+PONG¶");
}

#[test]
fn a_failed_look_up_lets_no_function_through() {
    let server = Server::start(&["requirepass pw"]);
    let mut admin = server.connect();
    admin.pipeline(&["AUTH pw", "SET kept 1"]);
    if admin.call(&format!("FUNCTION LOAD {LIBRARY}")).starts_with("-ERR unknown command") {
        return assert!(
            Proxy::start(&server, "", &[]).connect().pipeline(&["AUTH pw", "FCALL wipe 0"])[1]
                .starts_with("-ERR unknown")
        );
    }
    admin.call("ACL SETUSER narrow on >pw ~* +fcall");
    let conversations: [&[&str]; 4] = [
        &["FCALL wipe 0"],
        &["MULTI", "FCALL wipe 0", "EXEC"],
        &["MULTI", "SELECT 0", "FCALL wipe 0", "EXEC"],
        &["HELLO 3", "SUBSCRIBE news", "FCALL wipe 0"],
    ];
    for (lines, rotates) in
        conversations.into_iter().flat_map(|lines| [(lines, false), (lines, true)])
    {
        admin.call("CONFIG SET requirepass pw");
        let proxy = Proxy::start(&server, "", &[]);
        // Neither a client that has not logged in nor one that may not ask speaks for the next.
        assert!(proxy.connect().pipeline(&["AUTH narrow pw", "FCALL hello 0"])[1] == ":1¶");
        let mut client = proxy.connect();
        assert!(client.pipeline(&["FCALL wipe 0", "AUTH pw"])[0].starts_with("-NOAUTH"));
        if rotates {
            admin.call("CONFIG SET requirepass new");
        }
        let replies = client.pipeline(lines);
        assert!(replies.iter().any(|reply| is_refused(reply)), "{lines:?}: {replies:?}");
    }
    let (proxy, lines) =
        (Proxy::start(&server, "", &[]), ["WATCH k", "MULTI", "FCALL wipe 0", "EXEC"]);
    let mut client = proxy.connect();
    client.call("AUTH new");
    admin.call("CONFIG SET requirepass newer");
    assert!(client.pipeline(&lines)[2].starts_with("-ERR respguard[unchecked-script]"));
    assert_eq!(admin.call("EXISTS kept"), ":1¶");
}

#[test]
fn block_makes_a_client_send_the_text() {
    let server = Server::start(&["rename-command SCRIPT \"\""]);
    let proxy = Proxy::start(&server, "[rules.unchecked-script]\naction = 'block'", &[]);
    let call = format!("EVALSHA {} 0", redis::Script::new("return 7").get_hash());
    server.call("EVAL \"return 7\" 0");
    assert!(
        proxy.call(&call).starts_with("-NOSCRIPT No matching script. respguard[unchecked-script]")
    );
    assert_eq!([proxy.call("EVAL \"return 7\" 0"), proxy.call(&call)], [":7¶"; 2]);
    let hidden = proxy.call("EVAL \"return loadstring(ARGV[1])()\" 0 \"return 1\"");
    assert!(hidden.starts_with("-NOPERM respguard[unchecked-script]"), "{hidden}");
}

#[cfg(target_os = "linux")]
#[test]
fn many_large_scripts_at_once_take_little_memory() {
    let (_server, proxy) = start("");
    let line = "local a = redis.call('GET', KEYS[1]) if a then x = x + #a end ";
    let body = format!("do {line} end ").repeat(58_000 / (line.len() + 8));
    let mut clients: Vec<_> = (0..32).map(|_| proxy.connect()).collect();
    for (number, client) in clients.iter_mut().enumerate() {
        client.send(&[format!("EVAL \"local x = {number} {body} return x\" 1 k")]);
    }
    for (number, client) in clients.iter_mut().enumerate() {
        assert_eq!(client.reply(), format!(":{number}¶"));
    }
    assert!(proxy.megabytes("VmHWM") < 64, "{} MB", proxy.megabytes("VmHWM"));
}

/// Each piece of junk takes the parser its whole budget, so they would be answered first if
/// everything queued behind them.
#[test]
fn junk_holds_up_only_its_sender() {
    let (server, proxy) = start("");
    let junk = |number| {
        let mut wire = proxy.connect();
        wire.send(&[format!("EVAL '{number}{}' 0", "( ] if { = ".repeat(30_000))]);
        wire
    };
    let mut senders: Vec<_> = (0..8).map(junk).collect();
    eventually("one piece has been analysed", || server.calls("eval") > 0);
    assert!(is_refused(&proxy.call(&format!("EVAL {WIPE} 0"))));
    assert!(server.calls("eval") < 8);
    assert!(senders[0].reply().starts_with("-ERR Error compiling"));
}
