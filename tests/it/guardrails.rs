//! The refusals and warnings, as a client and an operator meet them.

mod indirect;
mod renamed;

use crate::support::*;

#[test]
fn a_refusal_keeps_its_place_and_the_connection() {
    let (server, proxy) = start("");
    let replies = proxy.connect().pipeline(&["SET a 1", "flushall", "SHUTDOWN NOSAVE", "GET a"]);
    assert!(
        replies[1].starts_with("-NOPERM respguard[flush]: FLUSHALL would erase every database. ")
    );
    assert!(replies[2].starts_with("-NOPERM respguard[server-admin]: SHUTDOWN "));
    assert_eq!((&*replies[0], &*replies[3]), ("+OK¶", "$1¶1¶"));
    assert_eq!(server.calls("flushall"), 0);
}

#[test]
fn a_refusal_aborts_a_transaction() {
    let (server, proxy) = start("");
    let replies = proxy.connect().pipeline(&["MULTI", "SET a 1", "FLUSHDB", "SET b 1", "EXEC"]);
    assert!(
        replies[2].starts_with("-NOPERM respguard[flush]") && replies[4].starts_with("-EXECABORT")
    );
    assert_eq!((&*replies[3], &*server.call("DBSIZE")), ("+QUEUED¶", ":0¶"));
}

#[test]
fn a_refusal_honours_client_reply() {
    let (server, proxy) = start("");
    let mut client = proxy.connect();
    client.send(&[
        "CLIENT REPLY SKIP",
        "FLUSHALL",
        "SAVE",
        "CLIENT REPLY OFF",
        "FLUSHDB",
        "KEYS *",
        "CLIENT REPLY ON",
        "SWAPDB 0 1",
    ]);
    let replies = client.replies(3);
    assert!(
        replies[0].contains("SAVE acts")
            && replies[1] == "+OK¶"
            && replies[2].contains("SWAPDB would"),
        "{replies:?}"
    );
    assert_eq!(server.calls("flushall") + server.calls("flushdb") + server.calls("keys"), 0);
}

#[test]
fn rules_hold_where_replies_cannot_be_counted() {
    needs_all_rights();
    let (server, proxy) = start("");
    let mut client = proxy.connect();
    client.send(&["REPLCONF ACK 0", "FLUSHALL", "KEYS *", "PING"]);
    let replies = client.replies(3);
    assert!(
        replies[0].starts_with("-NOPERM respguard[flush]")
            && replies[1].starts_with("-NOPERM respguard[keys]")
    );
    assert_eq!((&*replies[2], server.calls("flushall")), ("+PONG¶", 0));
}

#[test]
fn a_refusal_is_recognised_behind_an_array_that_came_up_short() {
    let (_server, proxy) = start("");
    let short_exec = ["MULTI", "REPLCONF ACK 0", "EXEC", "FLUSHALL", "ECHO over"];
    let heard = proxy.connect().send(&short_exec).until("over\r\n");
    assert!(heard.contains("¶-NOPERM respguard[flush]"), "{heard}");
}

#[test]
fn no_spelling_gets_round() {
    let (server, proxy) = start("");
    server.call("SET a 1");
    let mut client = proxy.connect();
    let mut attempts: Vec<_> = (0..10_000).map(|n| format!(r#""FLUSHALL\x00{n}""#)).collect();
    attempts.extend((0..3000).map(|n| format!(r#"CONFIG "SET\x00{n}" maxmemory 1"#)));
    assert!(
        client.pipeline(&attempts).iter().all(|reply| reply.starts_with("-ERR unknown command"))
    );
    for spelling in
        [&b"fLuShAlL\n"[..], b"\"\\x46LUSH\\ALL\"\r\n", b"FLUSH'ALL'\n", b"*1\rX$8\rXFLUSHALLXX"]
    {
        assert!(client.write(spelling).reply().starts_with("-NOPERM respguard[flush]"));
    }
    assert_eq!((&*server.call("DBSIZE"), &*server.info("maxmemory")), (":1¶", "0"));
}

#[test]
fn an_exception_goes_by_what_redis_confirmed() {
    needs_all_rights();
    let allow = "[[allow]]\nrule = 'flush'\ncommand = 'FLUSHDB'\ndb = 3\nreason = 'cache'\n\
        [[allow]]\nrule = 'flush'\nuser = 'admin'\nreason = 'operators'";
    let server = Server::start(&["user admin on >pw ~* +@all"]);
    let proxy = Proxy::start(&server, allow, &[]);
    for (conversation, runs) in [
        (&["SELECT 3", "FLUSHDB"][..], true),
        (&["AUTH admin pw", "FLUSHALL"], true),
        (&["SELECT 3 x", "FLUSHDB"], false),
        (&["SELECT 3", "RESET", "FLUSHDB"], false),
        (&["SELECT 3", "MULTI", "SELECT 0", "FLUSHDB"], false),
        (&["SELECT 3", "MULTI", "SELECT 0", "EXEC", "FLUSHDB"], false),
        (&["SELECT 3", "MULTI", "SELECT 0", "DISCARD", "FLUSHDB"], true),
        (&["MULTI", "SELECT 3", "DISCARD", "FLUSHDB"], false),
        (&["AUTH admin wrong", "FLUSHALL"], false),
        (&["AUTH admin pw", "HELLO 2 AUTH default x BOGUS", "FLUSHALL"], false),
    ] {
        let last = proxy.connect().pipeline(conversation).pop().unwrap();
        assert_eq!(last == "+OK¶", runs, "{conversation:?} gave {last}");
        assert_eq!(last.starts_with("-NOPERM respguard[flush]"), !runs);
    }
    let silent_select = ["SELECT 3", "CLIENT REPLY SKIP", "SELECT 0", "FLUSHDB"];
    assert!(
        proxy.connect().send(&silent_select).replies(2)[1].starts_with("-NOPERM respguard[flush]")
    );
}

#[test]
fn a_warning_is_logged_once_with_client_shape_and_fix_and_no_secret() {
    let (_server, proxy) = start("");
    let mut client = proxy.connect();
    client.call("CLIENT SETNAME billing");
    for id in 0..12 {
        assert_eq!(client.call(&format!("SET lock:{} hunter2 NX", 987_650 + id)), "+OK¶");
    }
    let findings = proxy.findings();
    assert_eq!(
        findings.iter().map(|finding| finding["count"].as_u64().unwrap()).collect::<Vec<_>>(),
        [1, 10]
    );
    assert_eq!(
        findings[0]["message"],
        "saw `SET lock:{id} ? NX`: the key is claimed with NX and never expires"
    );
    assert_eq!(findings[0]["client"], "billing from 127.0.0.1");
    assert!(findings[0]["fix"].as_str().unwrap().contains("PX") && findings[0]["harm"].is_string());
    assert!(!proxy.log().contains("hunter2") && !proxy.log().contains("98765"));
}

#[test]
fn observe_mode_changes_nothing_and_reports_everything() {
    needs_all_rights();
    let server = Server::start(&[]);
    let proxy = Proxy::start(&server, "[[ttl]]\nprefix = 'cache:'\nttl = '1m'", &["--observe"]);
    let replies = proxy.connect().pipeline(&["SET cache:a 1", "TTL cache:a", "KEYS *", "FLUSHALL"]);
    assert_eq!(replies, ["+OK¶", ":-1¶", "*1¶$7¶cache:a¶", "+OK¶"]);
    assert_eq!((server.calls("keys"), server.calls("scan"), server.calls("multi")), (1, 0, 0));
    assert!(proxy.finding("flush").contains("would block `FLUSHALL`"));
    assert!(
        proxy.finding("keys").contains("would rewrite")
            && proxy.finding("missing-ttl").contains("would rewrite")
    );
}

#[test]
fn protected_mode_survives_the_proxy() {
    let from = |proxy: &Proxy, source: &str, line: &str| {
        let header = format!("PROXY TCP4 {source} 127.0.0.1 5000 6380\r\n");
        proxy.connect().write(&[header.as_bytes(), &encode(&[line])].concat()).reply()
    };
    let (server, proxy) = start("proxy_protocol = true");
    assert!(
        from(&proxy, "203.0.113.9", "SET a 1")
            .starts_with("-DENIED respguard is in protected mode")
    );
    assert_eq!(from(&proxy, "127.0.0.1", "EXISTS a"), ":0¶");
    let open = Proxy::start(&server, "proxy_protocol = true\nprotected_mode = false", &[]);
    assert_eq!(from(&open, "203.0.113.9", "PING"), "+PONG¶");
    server.call("CONFIG SET requirepass pw");
    assert_eq!(from(&proxy, "203.0.113.9", "AUTH pw"), "+OK¶");
}
