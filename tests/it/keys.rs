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
    // On a busy machine the deleting script would make the server answer BUSY.
    let server = Server::start(&["lua-time-limit 600000"]);
    let proxy = Proxy::start(&server, "", &[]);
    fill(&server, "stay:", 20_000);
    fill(&server, "go:", 200_000);
    let mut client = proxy.connect();
    client.send(&["KEYS stay:*"]);
    server.call("EVAL \"for i = 1, 200000 do redis.call('DEL', 'go:' .. i) end\" 0");
    let reply = client.reply();
    assert!(reply.starts_with("*20000¶"));
    assert_eq!(names(&reply).into_iter().collect::<HashSet<_>>().len(), 20_000);
    assert!(server.calls("keys") == 0 && server.calls("scan") > 10);
    assert!(proxy.finding("keys").contains("rewrote `KEYS stay:*`"));
}

#[test]
fn the_walk_sees_earlier_writes_and_no_later_ones_and_keeps_a_watch() {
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
    let (_server, proxy) = start("");
    assert_eq!(
        proxy.connect().send(&["SET a 1", "KEYS *", "PING"]).half_close().rest(),
        "+OK¶*1¶$1¶a¶+PONG¶"
    );
}

#[test]
fn the_rewrite_gives_no_new_right() {
    let users = [
        "requirepass pw",
        "user careful on >c ~* +@all -@dangerous",
        "user odd on >o ~* +@all -scan",
    ];
    let server = Server::start(&users);
    let proxy = Proxy::start(&server, "", &[]);
    for lines in [&["KEYS *"][..], &["AUTH careful c", "KEYS *"]] {
        assert_eq!(proxy.connect().pipeline(lines), server.connect().pipeline(lines));
    }
    assert!(
        proxy.connect().pipeline(&["AUTH odd o", "KEYS *"])[1]
            .starts_with("-ERR respguard[keys]: ")
    );

    // With its password changed, the client still works but the proxy cannot ask for it.
    let mut client = proxy.connect();
    assert_eq!(client.pipeline(&["AUTH pw", "SET a 1"]), ["+OK¶"; 2]);
    server.connect().pipeline(&["AUTH pw", "CONFIG SET requirepass other"]);
    assert_eq!(client.call("KEYS *"), "*1¶$1¶a¶");
    assert!(client.pipeline(&["MULTI", "KEYS *"])[1].contains("size is unknown"));
}

#[test]
fn a_limit_gives_an_error_and_never_a_short_list() {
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
    }
}

#[test]
fn only_so_many_walks_run_at_once() {
    let (server, proxy) = start("[rules.keys]\nmax_walks = 1");
    fill(&server, "k", 200_000);
    let mut clients: Vec<_> = (0..6).map(|_| proxy.connect()).collect();
    clients.iter_mut().for_each(|client| _ = client.send(&["KEYS none"]));
    let replies: HashSet<_> = clients.iter_mut().map(Wire::reply).collect();
    let busy = "-ERR respguard[keys]: 1 walks are under way already; try again¶";
    assert_eq!(replies, HashSet::from(["*0¶".into(), busy.into()]));
    assert_eq!(proxy.call("KEYS none"), "*0¶");
}

#[test]
fn inside_a_transaction_the_size_of_the_database_decides() {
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
