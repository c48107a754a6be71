//! Commands that change a connection's state, under names that `rename-command` gave them.

use crate::support::*;

const POLICY: &str = "[[ttl]]\nprefix = 'c:'\ndb = 0\nttl = '1h'";

/// The command gets an `x` before its name.
fn renaming(command: &str, more: &[&str]) -> Server {
    Server::start(&[&[&*format!("rename-command {command} x{command}")], more].concat())
}

#[test]
fn replies_are_those_of_a_direct_connection() {
    let cases: [(&str, &[&str], usize); 6] = [
        ("MULTI", &["xMULTI", "HSET c:h f v", "UNHEARD", "EXEC"], 4),
        ("EXEC", &["MULTI", "DEL c:h", "xEXEC", "HSET c:h f v"], 4),
        ("SUBSCRIBE", &["PSUBSCRIBE p*", "xSUBSCRIBE a b"], 3),
        ("UNSUBSCRIBE", &["SUBSCRIBE a", "xUNSUBSCRIBE a"], 2),
        ("CLIENT", &["xCLIENT REPLY OFF", "HSET c:h f v", "xCLIENT REPLY ON"], 1),
        ("CLIENT", &["xCLIENT REPLY SKIP", "HSET c:h f v"], 0),
    ];
    for (command, lines, replies) in cases {
        let server = renaming(command, &[]);
        let proxy = Proxy::start(&server, POLICY, &[]);
        let converse = |mut client: Wire| {
            server.call("DEL c:h");
            client.send(lines).send(&["PING"]).replies(replies + 1)
        };
        assert_eq!(converse(proxy.connect()), converse(server.connect()), "{lines:?}");
    }
}

#[test]
fn the_writes_of_a_transaction_get_their_ttl() {
    for (command, multi, exec) in [("MULTI", "xMULTI", "EXEC"), ("EXEC", "MULTI", "xEXEC")] {
        let server = renaming(command, &[]);
        let proxy = Proxy::start(&server, POLICY, &[]);
        let mut client = proxy.connect();
        let replies = [multi, "HSET c:h f v", exec].map(|line| client.call(line));
        assert_eq!(replies, ["+OK¶", "+QUEUED¶", "*1¶:1¶"]);
        eventually("the hash has its TTL", || server.connect().integer("TTL c:h") > 3500);
    }
}

#[test]
fn another_databases_policy_does_not_follow_a_select() {
    let server =
        renaming("SELECT", &["user wide on >pw ~* +@all", "user narrow on >pw ~* +@all -command"]);
    for user in ["narrow", "wide"] {
        let proxy = Proxy::start(&server, POLICY, &[]);
        let lines = [&format!("AUTH {user} pw"), "xSELECT 1", "SET c:s v", "TTL c:s"];
        assert_eq!(proxy.connect().pipeline(&lines), ["+OK¶", "+OK¶", "+OK¶", ":-1¶"], "{user}");
    }
}

#[test]
fn another_users_exception_does_not_follow_a_login() {
    needs_all_rights();
    let server = renaming("AUTH", &["requirepass pw", "user app on >a ~* +@all"]);
    let config = "[[allow]]\nrule = 'flush'\nuser = 'default'\nreason = 'the administrator'";
    let proxy = Proxy::start(&server, config, &[]);
    let replies = proxy.connect().pipeline(&["xAUTH app a", "FLUSHDB"]);
    assert!(replies[0] == "+OK¶" && replies[1].contains("respguard[flush]"), "{replies:?}");
}

#[test]
fn a_ttl_stays_in_its_database_when_its_client_selects_another_and_leaves() {
    let server = renaming("SELECT", &["user app on >pw ~* +@all -command"]);
    let mut other_db = server.connect();
    other_db.pipeline(&["xSELECT 3", "SET c:n kept"]);
    let proxy = Proxy::start(&server, POLICY, &[]);
    let replies = proxy.connect().pipeline(&["AUTH app pw", "INCR c:n", "xSELECT 3"]);
    assert_eq!(replies, ["+OK¶", ":1¶", "+OK¶"]);
    eventually("the key has its TTL", || server.connect().integer("TTL c:n") > 3500);
    assert_eq!(other_db.integer("TTL c:n"), -1);
}
