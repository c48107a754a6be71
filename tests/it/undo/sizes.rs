//! Which keys are too large to copy.

use crate::support::*;

/// Appends this many items of this length to the list `key`.
fn push(server: &Server, key: &str, count: usize, length: usize) {
    let script = "for i = 1, ARGV[1] do redis.call('rpush', KEYS[1], string.rep('x', ARGV[2])) end";
    assert_eq!(server.call(&format!("EVAL \"{script}\" 1 {key} {count} {length}")), "$-1¶");
}

#[test]
fn a_list_of_uneven_items_is_judged_by_its_true_size() {
    let (server, proxy) = start("[undo]\npath = 'undo'\nkeys = '*'");
    for (key, runs) in [
        ("large", [(600, 100), (60, 1 << 20)]),
        ("long", [(1100, 9000), (30, 1 << 20)]),
        ("small", [(1, 1 << 20), (500, 1024)]),
    ] {
        runs.into_iter().for_each(|(count, length)| push(&server, key, count, length));
    }
    let replies = proxy.connect().pipeline(&["DEL large", "DEL long", "DEL small"]);
    assert!(replies[..2].iter().all(|reply| reply.contains("max_key")), "{replies:?}");
    assert_eq!((&*replies[2], server.calls("dump")), (":1¶", 1));
}

#[test]
fn without_memory_usage_a_keys_length_is_the_bound() {
    for setting in ["rename-command MEMORY ''", "user app on >pw ~* +@all -memory"] {
        let server = Server::start(&[setting]);
        let proxy = Proxy::start(&server, super::UNDO, &[]);
        server.connect().pipeline(&[
            "SET s:1 v",
            "RPUSH s:2 v",
            "HSET s:3 f v",
            "SADD s:4 v",
            "ZADD s:5 1 v",
            "XADD s:6 * f v",
            "SETRANGE s:wide 99999 x",
        ]);
        push(&server, "s:long", 600, 1);
        let mut client = proxy.connect();
        client.call("AUTH app pw");
        assert_eq!(client.call("DEL s:1 s:2 s:3 s:4 s:5 s:6 s:none"), ":6¶");
        let replies = client.pipeline(&["DEL s:wide", "DEL s:long"]);
        assert!(replies.iter().all(|reply| reply.contains("max_key")), "{replies:?}");
        assert_eq!(server.calls("dump"), 6);
    }
}
