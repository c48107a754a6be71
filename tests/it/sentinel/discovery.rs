//! Clients that take the proxy for a Sentinel.

use super::{config, sentinel};
use crate::support::*;

#[test]
fn the_proxy_names_itself_as_the_primary() {
    needs_all_rights();
    let primary = Server::start(&[]);
    let sentinel = sentinel(&primary, &[]);
    let proxy = start(&sentinel, "");
    let own = |reply: String| reply.replace(&primary.port.to_string(), port(&proxy));
    for protocol in ["HELLO 2", "HELLO 3"] {
        let [mut client, mut direct] = [proxy.connect(), sentinel.connect()];
        client.call(protocol);
        direct.call(protocol);
        for line in [
            "SENTINEL get-master-addr-by-name main",
            "SENTINEL GET-MASTER-ADDR-BY-NAME other",
            "SENTINEL MASTER other",
            "SENTINEL SENTINELS main",
            "SENTINEL REPLICAS main",
            "SENTINEL SLAVES other",
        ] {
            // The two ports have as many digits.
            assert_eq!(client.call(line), own(direct.call(line)), "{line}");
        }
        let state = client.call("SENTINEL MASTER main");
        assert_eq!(state[..1], direct.call("SENTINEL MASTER main")[..1]);
        assert!(
            state.contains(&format!("ip¶$9¶127.0.0.1¶$4¶port¶$5¶{}¶", port(&proxy))),
            "{state}"
        );
        assert_eq!(client.call("SENTINEL MASTERS"), format!("*1¶{state}"));
    }
    let replies = proxy.connect().pipeline(&["INCR n", "SENTINEL FAILOVER main", "INCR n"]);
    assert_eq!([&replies[0], &replies[2]], [":1¶", ":2¶"]);
    assert!(replies[1].starts_with("-ERR respguard[sentinel]"));

    let proxy = start(&sentinel, "announce = 'guard.test:7000'");
    assert_eq!(proxy.call("SENTINEL GET-MASTER-ADDR-BY-NAME main"), "*2¶$10¶guard.test¶$4¶7000¶");
}

#[test]
fn discovery_needs_no_login_for_the_server_and_gives_none() {
    needs_all_rights();
    let primary = Server::start(&["requirepass data"]);
    let sentinel = sentinel(&primary, &["sentinel auth-pass main data", "requirepass watch"]);
    let proxy = start(&sentinel, "password = 'watch'");
    for (greeting, start, kind) in [
        ("CLIENT SETNAME shop", "+OK¶", '*'),
        ("AUTH watch", "+OK¶", '*'),
        ("HELLO 3", "%6¶", '%'),
        ("HELLO 3 AUTH default watch", "%6¶", '%'),
    ] {
        let lines =
            [greeting, "CLIENT SETINFO LIB-NAME x", "SENTINEL MASTER main", "PING", "GET k"];
        let replies = proxy.connect().pipeline(&lines);
        assert!(replies[0].starts_with(start) && replies[2].starts_with(kind), "{replies:?}");
        assert_eq!(replies[3], "+PONG¶");
        assert!(replies[4].starts_with("-NOAUTH"));
    }
    let replies = proxy.connect().pipeline(&["SUBSCRIBE +switch-master", "PING"]);
    assert_eq!(replies, ["*3¶$9¶subscribe¶$14¶+switch-master¶:1¶", "*2¶$4¶pong¶$0¶¶"]);

    for line in ["PING", "HELLO", "AUTH guess", "HELLO 3 AUTH default guess", "SUBSCRIBE news"] {
        assert_eq!(proxy.call(line), primary.call(line));
    }
    assert_eq!(proxy.connect().pipeline(&["AUTH data", "INCR n"]), ["+OK¶", ":1¶"]);
}

/// `more` continues the `[sentinel]` section.
fn start(sentinel: &Server, more: &str) -> Proxy {
    let listen = format!("127.0.0.1:{}", free_port());
    let proxy = Proxy::launch(&(config(&[sentinel.address()]) + more), &["--listen", &listen]);
    proxy.logged("is at");
    proxy
}

fn port(proxy: &Proxy) -> &str {
    proxy.address.rsplit(':').next().unwrap()
}
