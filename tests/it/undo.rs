//! Copies of deleted keys.

mod changes;
mod model;
mod scripts;
mod sizes;

use rustix::process::Signal;

use crate::{restore::task::Finished, support::*};

const UNDO: &str = "[undo]\npath = 'undo'\nkeys = 's:*'\nmax_key = '64kb'\n";

/// Restores what the proxy has saved into a server of its own.
fn restored(proxy: &Proxy) -> Server {
    needs_all_rights();
    let server = Server::start(&[]);
    restore_from(&[proxy], &server, "--apply").says(0, &[]);
    server
}

/// `args` are split at spaces.
fn restore_from(proxies: &[&Proxy], server: &Server, args: &str) -> Finished {
    let mut restore = respguard();
    restore.arg("restore").args(proxies.iter().map(|proxy| proxy.path("undo")));
    Finished::run(restore.args(["--upstream", &server.address()]).args(args.split(' ')), "")
}

fn named(proxy: &Proxy, name: &str) -> Wire {
    let mut client = proxy.connect();
    assert_eq!(client.call(&format!("CLIENT SETNAME {name}")), "+OK¶");
    client
}

#[test]
fn a_select_in_an_aborted_transaction_does_not_decide_which_key_is_copied() {
    let (server, mut proxy) = start(UNDO);
    server.call("SET s:1 kept");
    let lines = ["MULTI", "FLUSHALL", "SELECT 2", "EXEC", "DEL s:1"];
    assert_eq!(proxy.connect().pipeline(&lines)[4], ":1¶");
    proxy.stop(Signal::TERM);
    assert_eq!(restored(&proxy).call("GET s:1"), "$4¶kept¶");
}

#[test]
fn every_way_to_delete_or_replace_a_key_leaves_a_copy_and_the_same_replies() {
    let (direct, (server, mut proxy)) = (Server::start(&[]), start(UNDO));
    let ways: [&[&str]; 11] = [
        &["DEL other s:0 s:none"],
        &["UNLINK s:1", "DEL s:1", "GET s:1"],
        &["GETDEL s:2"],
        &["EXPIRE s:3 0"],
        &["PEXPIREAT s:4 1"],
        &["SET other new", "RENAME other s:5"],
        &["SADD set m", "SUNIONSTORE s:6 set"],
        &["MULTI", "INCR n", "DEL s:7", "EXEC"],
        &["WATCH n", "MULTI", "SELECT 0", "DEL s:8", "EXEC"],
        &["SELECT 1", "SET other new", "COPY other s:9 DB 0 REPLACE"],
        &["HELLO 3", "PING", "DEL s:10"],
    ];
    for (number, lines) in ways.into_iter().enumerate() {
        for server in [&direct, &server] {
            server.call(&format!("SET s:{number} old EX 9000"));
        }
        // HELLO's reply holds the connection's id.
        let skipped = usize::from(lines[0].starts_with("HELLO"));
        assert_eq!(
            proxy.connect().pipeline(lines)[skipped..],
            direct.connect().pipeline(lines)[skipped..]
        );
    }
    server.call("SET s:11 old EX 9000");
    proxy.connect().send(&["CLIENT REPLY OFF", "DEL s:11", "CLIENT REPLY ON"]).reply();
    proxy.stop(Signal::KILL);
    let restored = restored(&proxy);
    for number in 0..12 {
        assert_eq!(restored.call(&format!("GET s:{number}")), "$3¶old¶", "s:{number}");
        assert!(restored.connect().integer(&format!("TTL s:{number}")) > 8000);
    }
    assert_eq!(restored.call("DBSIZE"), ":12¶");
}

#[test]
fn a_write_in_the_same_pipeline_is_in_the_copy() {
    let (_server, proxy) = start(UNDO);
    let lines: Vec<_> =
        (0..20).flat_map(|n| [format!("SET s:{n} {n}"), format!("DEL s:{n}")]).collect();
    proxy.connect().pipeline(&lines);
    let (sets, deletes): (Vec<_>, Vec<_>) =
        (20..1500).map(|n| (format!("SET s:{n} {n}"), format!("DEL s:{n}"))).unzip();
    assert!(proxy.connect().pipeline(&[sets, deletes].concat()).ends_with(&[":1¶".into()]));
    let server = restored(&proxy);
    assert_eq!([server.call("DBSIZE"), server.call("GET s:7")], [":1500¶", "$1¶7¶"]);
}

#[test]
fn a_write_without_a_reply_is_in_the_copy() {
    let (_server, proxy) = start(UNDO);
    let mut client = proxy.connect();
    client.send(&["CLIENT REPLY OFF"]);
    for n in 0..10 {
        // Another connection's look-up would overtake these.
        client.send(&["INCR backlog"; 5000]).send(&[format!("SET s:{n} v"), format!("DEL s:{n}")]);
    }
    client.send(&["CLIENT REPLY ON", "SET s:10 v", "CLIENT REPLY SKIP", "DEL s:10", "DBSIZE"]);
    assert_eq!(client.replies(3), ["+OK¶", "+OK¶", ":1¶"]);
    assert_eq!(restored(&proxy).call("DBSIZE"), ":11¶");
}

#[test]
fn a_rename_that_waits_for_its_copy_still_leaves_a_policys_ttl_behind_in_time() {
    let (_server, proxy) = start(&format!("[[ttl]]\nprefix = 'c:'\nttl = '1h'\n{UNDO}"));
    proxy.call("SET c:k v");
    assert_eq!(proxy.connect().pipeline(&["RENAME c:k s:k", "TTL s:k"]), ["+OK¶", ":-1¶"]);
}

#[test]
fn a_delete_whose_copy_cannot_be_made_is_refused_with_the_reason() {
    let server =
        Server::start(&["user narrow on >pw ~* +del +multi +exec", "user app on >pw ~* +@all"]);
    let proxy = Proxy::start(&server, UNDO, &[]);
    server.connect().pipeline(&["SETRANGE s:big 99999 x", "MSET s:a 1 s:b 1 s:c 1 other 1"]);
    let replies = proxy.connect().pipeline(&["DEL s:a s:big", "DEL s:b"]);
    assert!(replies[0].starts_with("-ERR respguard[undo]") && replies[0].contains("max_key"));
    assert_eq!(replies[1], ":1¶");
    proxy.logged("undo cannot copy a key that");
    assert!(proxy.connect().pipeline(&["MULTI", "DEL s:big", "EXEC"])[2].starts_with("-EXECABORT"));

    let replies = proxy.connect().pipeline(&["MULTI", "RENAME s:a s:new", "DEL s:new", "EXEC"]);
    assert!(replies[2].contains("renames or moves") && replies[3].starts_with("-EXECABORT"));

    let replies = proxy.connect().pipeline(&["AUTH narrow pw", "DEL s:a", "DEL other"]);
    assert!(replies[1].contains("may not run MEMORY USAGE, DUMP and PTTL") && replies[2] == ":1¶");
    assert_eq!(server.call("EXISTS s:a s:big"), ":2¶");

    let mut client = proxy.connect();
    client.call("AUTH app pw");
    server.call("ACL SETUSER app resetpass >new");
    assert_eq!(client.pipeline(&["MULTI", "INCR n", "DEL s:c", "EXEC"])[3], "*2¶:1¶:1¶");
    assert_eq!(restored(&proxy).call("EXISTS s:b s:c"), ":2¶");
}

#[test]
fn a_full_store_refuses_deletes_unless_the_proxy_only_observes() {
    let server = Server::start(&["rdbcompression no"]);
    for (mode, reply) in [("enforce", "-ERR respguard[undo]"), ("observe", ":1¶")] {
        let proxy =
            Proxy::start(&server, &format!("mode = '{mode}'\n{UNDO}max_size = '16kb'"), &[]);
        server.call("SETRANGE s:k 30000 x");
        assert!(proxy.call("DEL s:k").starts_with(reply), "{mode}");
    }
}

#[test]
fn a_delete_that_undo_refuses_uses_none_of_the_senders_budget() {
    let (server, proxy) =
        start(&format!("[rules.mass-delete]\naction = 'block'\nmax_keys = '3/min'\n{UNDO}"));
    server.connect().pipeline(&["SETRANGE s:big 99999 x", "SET other 1"]);
    let mut client = proxy.connect();
    (0..5).for_each(|_| assert!(client.call("DEL s:big").starts_with("-ERR respguard[undo]")));
    assert_eq!(client.call("DEL other"), ":1¶");
}

#[test]
fn a_watched_transaction_gets_its_copies_after_a_change_of_password() {
    let server = Server::start(&["user app on >old ~* +@all"]);
    let proxy = Proxy::start(&server, UNDO, &[]);
    let mut client = proxy.connect();
    client.pipeline(&["AUTH app old", "SET s:a 1 EX 9000", "MSET s:b 2 s:kept 3"]);
    server.call("ACL SETUSER app resetpass >new");
    client.pipeline(&["WATCH s:kept", "SET s:kept 4"]);
    assert_eq!(client.pipeline(&["MULTI", "DEL s:kept", "EXEC"]), ["+OK¶", "+QUEUED¶", "*-1¶"]);
    let lines = ["WATCH s:a", "MULTI", "DEL s:a s:none", "INCR n", "DEL s:b", "EXEC", "GET s:a"];
    assert_eq!(client.pipeline(&lines)[4..], ["+QUEUED¶", "*3¶:1¶:1¶:1¶", "$-1¶"]);
    let copy = restored(&proxy);
    assert_eq!(copy.call("MGET s:a s:b s:kept"), "*3¶$1¶1¶$1¶2¶$-1¶");
    assert!(copy.connect().integer("TTL s:a") > 8000);
}

#[test]
fn a_protected_delete_does_not_wait_with_a_delayed_command_behind_it() {
    let server = Server::start(&[]);
    let drill = "[[rule]]\nid = 'slow'\naction = 'delay'\ndelay = '1m'\ncommand = 'SET'";
    let proxy = Proxy::start(&server, &format!("{UNDO}{drill}"), &["--drills"]);
    server.call("SET s:1 kept");
    assert_eq!(proxy.connect().send(&["DEL s:1", "SET later 1"]).reply(), ":1¶");
    assert_eq!(server.call("EXISTS s:1 later"), ":0¶");
}
