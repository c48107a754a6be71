//! KEYS as a SCAN walk.

use std::collections::HashSet;

use crate::support::*;

fn fill(server: &Server, prefix: &str, count: usize) {
    let script = "for i = 1, ARGV[2] do redis.call('SET', ARGV[1] .. i, '') end";
    server.call(&format!("EVAL \"{script}\" 0 {prefix} {count}"));
}

fn names(reply: &str) -> Vec<&str> {
    reply.split('¶').skip(2).step_by(2).collect()
}

#[test]
fn every_key_comes_once_while_the_table_shrinks() {
    needs_all_rights();
    // On a busy machine the deleting script would make the server answer BUSY.
    let server = Server::start(&["lua-time-limit 600000"]);
    let proxy = Proxy::start(&server, "", &[]);
    fill(&server, "stay:", 20_000);
    fill(&server, "go:", 200_000);
    let mut client = proxy.connect();
    client.send(&["KEYS stay:*"]);
    eventually("the walk has begun", || server.calls("scan") > 0);
    server.call("EVAL \"for i = 1, 200000 do redis.call('DEL', 'go:' .. i) end\" 0");
    let reply = client.reply();
    assert!(reply.starts_with("*20000¶"), "{reply:.200}");
    assert_eq!(names(&reply).into_iter().collect::<HashSet<_>>().len(), 20_000);
    assert!(server.calls("keys") == 0 && server.calls("scan") > 10);
    assert!(proxy.finding("keys").contains("rewrote `KEYS stay:*`"));
}

#[test]
fn the_walk_sees_earlier_writes_and_no_later_ones_and_keeps_a_watch() {
    needs_all_rights();
    let (server, proxy) = start("");
    let mut client = proxy.connect();
    let replies = client.pipeline(&[
        "SELECT 2",
        "WATCH w",
        "SET a 1",
        r#"SET "" 1"#,
        "KEYS a*",
        r#"KEYS """#,
        "SET ab 1",
    ]);
    assert_eq!(replies[4..6], ["*1¶$1¶a¶", "*1¶$0¶¶"]);
    server.connect().pipeline(&["SELECT 2", "SET w 1"]);
    assert_eq!(client.pipeline(&["MULTI", "EXEC"])[1], "*-1¶");
}

#[test]
fn a_half_closed_client_gets_its_answer() {
    needs_all_rights();
    let (_server, proxy) = start("");
    assert_eq!(
        proxy.connect().send(&["SET a 1", "KEYS *", "PING"]).half_close().rest(),
        "+OK¶*1¶$1¶a¶+PONG¶"
    );
}

const USERS: [&str; 5] = [
    "requirepass pw",
    "user careful on >pw ~* +@all -@dangerous",
    "user reader on >pw ~* +@read -@dangerous",
    "user lister on >pw ~* +@read",
    "user odd on >pw ~* +@all -scan",
];

#[test]
fn the_rewrite_gives_no_new_right() {
    needs_all_rights();
    let server = Server::start(&USERS);
    let proxy = Proxy::start(&server, "", &[]);
    server.connect().pipeline(&["AUTH pw", "SET a 1"]);
    for login in ["PING", "AUTH careful pw", "AUTH reader pw", "AUTH lister pw"] {
        for lines in [&[login, "KEYS *", "PING"][..], &[login, "WATCH a", "KEYS *"]] {
            assert_eq!(proxy.connect().pipeline(lines), server.connect().pipeline(lines));
        }
    }
    assert!(
        proxy.connect().pipeline(&["AUTH odd pw", "KEYS *"])[1]
            .starts_with("-ERR respguard[keys]: ")
    );

    let renamed = Server::start(&["rename-command KEYS \"\""]);
    assert_eq!(Proxy::start(&renamed, "", &[]).call("KEYS *"), renamed.call("KEYS *"));
}

#[test]
fn a_right_that_cannot_be_checked_is_not_assumed_on_a_large_database() {
    let server = Server::start(&USERS[1..]);
    let proxy = Proxy::start(&server, "[rules.keys]\nsmall_database = 10", &[]);
    fill(&server, "k", 11);
    let refusal = proxy.connect().pipeline(&["AUTH reader pw", "KEYS *"]).pop().unwrap();
    assert!(refusal.starts_with("-NOPERM respguard[keys]: only MULTI can show"), "{refusal}");
    proxy.logged("KEYS got an error instead of its answer");
    assert_eq!(server.calls("keys") + server.calls("scan"), 0);
}

#[test]
fn a_changed_password_changes_no_answer() {
    needs_all_rights();
    let server = Server::start(&USERS);
    let (proxy, mut admin) = (Proxy::start(&server, "", &[]), server.connect());
    let (mut client, mut careful) = (proxy.connect(), proxy.connect());
    assert_eq!(client.pipeline(&["AUTH pw", "SET a 1"]), ["+OK¶"; 2]);
    careful.call("AUTH careful pw");
    admin.pipeline(&[
        "AUTH pw",
        "CONFIG SET requirepass new",
        "ACL SETUSER careful resetpass >new",
    ]);
    assert_eq!(client.call("KEYS *"), "*1¶$1¶a¶");
    assert_eq!(client.pipeline(&["MULTI", "INCR a", "KEYS a", "EXEC"])[3], "*2¶:2¶*1¶$1¶a¶");
    assert!(
        careful.call("KEYS *").starts_with("-NOPERM")
            && !careful.call("KEYS *").contains("respguard")
    );
    // A WATCH rules out every way to ask.
    assert!(client.pipeline(&["WATCH a", "MULTI", "KEYS a"])[2].contains("size is unknown"));
}

#[test]
fn a_full_server_changes_no_answer() {
    needs_all_rights();
    let (server, proxy) = start("");
    let mut admin = server.connect();
    eventually("the proxy's check of the server has come and gone", || {
        let info = admin.call("INFO everything");
        info.contains("cmdstat_hello:") && info.contains("connected_clients:1¶")
    });
    assert_eq!(admin.call("CONFIG SET maxclients 2"), "+OK¶");
    let mut client = proxy.connect();
    assert_eq!(client.pipeline(&["SET a 1", "KEYS *"])[1], "*1¶$1¶a¶");
    assert_eq!(client.pipeline(&["MULTI", "INCR a", "KEYS a", "EXEC"])[3], "*2¶:2¶*1¶$1¶a¶");
}

#[test]
fn walks_open_no_connections() {
    needs_all_rights();
    let (server, proxy) = start("");
    let mut client = proxy.connect();
    for _ in 0..100 {
        assert_eq!(client.pipeline(&["KEYS *", "MULTI", "KEYS *", "EXEC"])[3], "*1¶*0¶");
    }
    assert!(server.info("total_connections_received").parse::<u32>().unwrap() < 10);
}

#[test]
fn a_huge_count_is_lowered() {
    let (server, proxy) = start("[rules.keys]\nmax_count = 100");
    fill(&server, "k", 2000);
    server.call("EVAL \"for i = 1, 2000 do redis.call('SADD', 's', 'm' .. i) end\" 0");
    for line in [
        "SCAN 0 MATCH k* COUNT 2147483647",
        "SSCAN s 0 COUNT 5 count 99999",
        "SCAN 0 MATCH COUNT COUNT 9999",
    ] {
        let reply = proxy.call(line);
        assert!(reply.starts_with("*2¶") && !reply.starts_with("*2¶$1¶0¶"), "{line}");
    }
    assert!(proxy.finding("keys").contains("so it becomes 100"));
    assert_eq!(proxy.call("SCAN 0 COUNT x"), server.call("SCAN 0 COUNT x"));
}

#[test]
fn a_limit_gives_an_error_and_never_a_short_list() {
    needs_all_rights();
    let server = Server::start(&[]);
    fill(&server, "k", 50_000);
    for (setting, cause) in
        [("max_result = '10kb'", "is over 10240 bytes"), ("timeout = '1ms'", "took over 1ms")]
    {
        let proxy = Proxy::start(&server, &format!("[rules.keys]\n{setting}"), &[]);
        let replies = proxy.connect().pipeline(&["KEYS *", "PING"]);
        assert!(
            replies[0].starts_with("-ERR respguard[keys]: ") && replies[0].contains(cause),
            "{replies:?}"
        );
        assert_eq!(replies[1], "+PONG¶");
        proxy.logged(cause);
    }
}

#[test]
fn walks_past_the_limit_wait_their_turn() {
    needs_all_rights();
    let server = Server::start(&[]);
    fill(&server, "k", 2000);
    for config in ["", "[rules.keys]\nmax_walks = 2"] {
        let proxy = Proxy::start(&server, config, &["--workers", "2"]);
        let mut clients: Vec<_> = (0..100).map(|_| proxy.connect()).collect();
        clients.iter_mut().for_each(|client| _ = client.send(&["KEYS k2000"]));
        assert!(clients.iter_mut().all(|client| client.reply() == "*1¶$5¶k2000¶"));
    }
}

#[test]
fn inside_a_transaction_the_size_of_the_database_decides() {
    needs_all_rights();
    let (server, proxy) = start("[rules.keys]\nsmall_database = 100");
    fill(&server, "k", 100);
    let transaction = ["MULTI", "KEYS k100", "INCR n", "EXEC"];
    assert_eq!(proxy.connect().pipeline(&transaction)[3], "*2¶*1¶$4¶k100¶:1¶");
    let replies = proxy.connect().pipeline(&transaction);
    assert!(
        replies[1].starts_with("-NOPERM respguard[keys]") && replies[3].starts_with("-EXECABORT")
    );
}

#[test]
fn block_refuses() {
    let (server, proxy) = start("[rules.keys]\naction = 'block'");
    assert!(proxy.call("KEYS *").starts_with("-NOPERM respguard[keys]: KEYS holds the server"));
    assert_eq!(server.calls("keys") + server.calls("scan"), 0);
}
