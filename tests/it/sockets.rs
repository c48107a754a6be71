//! Unix sockets, IPv6, host names, the PROXY protocol and time-outs.

use std::{fs, net::TcpListener};

use rustix::process::Signal;

use crate::support::*;

const BALANCED: &str =
    "proxy_protocol = true\nprotected_mode = false\n[audit]\npath = 'audit.jsonl'\n";

#[test]
fn unix_sockets_on_both_sides() {
    needs_all_rights();
    let server = Server::start(&["unixsocket redis.sock"]);
    let (upstream, socket) = (server.path("redis.sock"), server.path("guard.sock"));
    let [upstream, listen] = [&upstream, &socket].map(|path| format!("unix://{}", path.display()));
    let launch = || Proxy::launch("", &["--upstream", &upstream, "--listen", &listen]);
    let mut proxy = launch();
    assert_guards(&proxy);
    assert!(proxy.call("CLIENT INFO").contains("redis.sock"));

    proxy.stop(Signal::KILL);
    let mut successor = launch();
    assert_guards(&successor);
    assert!(successor.stop(Signal::TERM).success() && !socket.exists());
}

#[test]
fn ipv6_on_both_sides() {
    needs_all_rights();
    let server = Server::start(&["bind ::1"]);
    let upstream = format!("redis://[::1]:{}", server.port);
    assert_guards(&Proxy::launch("", &["--upstream", &upstream, "--listen", "[::1]:0"]));
}

#[test]
fn a_named_upstream_may_start_after_the_proxy() {
    needs_all_rights();
    let port = free_port();
    let proxy = Proxy::launch("", &["--upstream", &format!("localhost:{port}")]);
    proxy.logged("does not answer yet");
    let refusal = format!("-ERR respguard[upstream]: cannot reach localhost:{port}");
    assert!(proxy.connect().rest().starts_with(&refusal));
    let _server = Server::start_on(port, &[]);
    assert_guards(&proxy);
}

#[test]
fn the_audit_log_has_the_address_from_a_proxy_header() {
    let (_server, proxy) = start(BALANCED);
    let binary = |rest: &[u8]| [b"\r\n\r\n\0\r\nQUIT\n", rest].concat();
    let headers = [
        (b"PROXY TCP4 192.0.2.1 192.0.2.9 1001 6380\r\n".to_vec(), "192.0.2.1:1001"),
        (b"PROXY TCP6 2001:db8::1 2001:db8::9 1002 6380\r\n".to_vec(), "[2001:db8::1]:1002"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.0.1:"),
        // With a trailing field of type NOOP, as cloud balancers add theirs.
        (
            binary(b"\x21\x11\0\x10\xc0\0\x02\x03\xc0\0\x02\x09\x03\xeb\x18\xec\x04\0\x01x"),
            "192.0.2.3:1003",
        ),
        (binary(b"\x20\0\0\0"), "127.0.0.1:"),
        (binary(b"\x20\x11\0\0"), "127.0.0.1:"),
        (b"PROXY UNKNOWN a b c d e\r\n".to_vec(), "127.0.0.1:"),
        (binary(&[b"\x21\x21\0\x24", &[1; 32][..], b"\x03\xec\0\0"].concat()), "[101:101:"),
    ];
    for (number, (header, address)) in headers.into_iter().enumerate() {
        let (mut client, key) = (proxy.connect(), format!("key-{number}"));
        let bytes = [header, encode(&[format!("INCR {key}")])].concat();
        assert_eq!(client.write(&bytes[..7]).write(&bytes[7..]).reply(), ":1¶");
        let record = || {
            let log = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
            log.lines().find(|line| line.contains(&key)).map(str::to_owned)
        };
        eventually("the command is audited", || record().is_some());
        assert!(record().unwrap().contains(&format!("\"addr\":\"{address}")), "{:?}", record());
    }
}

#[test]
fn a_connection_without_its_proxy_header_runs_nothing() {
    let (server, proxy) = start(BALANCED);
    for start in [
        "",
        "PROXY TCP4 nonsense\r\n",
        "PROXY TCP4 ::1 ::1 1 2\r\n",
        "PROXY TCP4 192.0.2.1 192.0.2.9 01 2\r\n",
        "\r\n\r\n\0\r\nQUIT\n\x21\x11\0\0",
        "\r\n\r\n\0\r\nQUIT\n\x22\0\0\0",
        &"PROXY ".repeat(40),
    ] {
        let bytes = [start.as_bytes(), &encode(&["INCR counter"])].concat();
        assert_eq!(proxy.connect().write(&bytes).rest(), "");
    }
    proxy.logged("no valid PROXY header");
    assert_eq!(server.calls("incr"), 0);
}

#[test]
fn protected_mode_sees_through_a_local_balancer() {
    let (_server, proxy) = start("proxy_protocol = true");
    let header = b"PROXY TCP4 192.0.2.1 192.0.2.9 1001 6380\r\n";
    assert!(proxy.connect().write(header).call("PING").starts_with("-DENIED"));
}

#[test]
fn a_silent_handshake_times_out_and_an_idle_client_does_not() {
    let (server, proxy) = start("proxy_protocol = true\n[limits]\nconnect_timeout = '3s'");
    let mut blocked = proxy.connect();
    blocked.write(b"PROXY UNKNOWN\r\n").send(&["BLPOP jobs 0"]);
    assert_eq!(proxy.connect().write(b"PROXY TCP4").rest(), "");
    proxy.logged("handshake failed: no answer in 3s");
    server.call("RPUSH jobs x");
    assert_eq!(blocked.reply(), "*2¶$4¶jobs¶$1¶x¶");
}

#[test]
fn an_upstream_that_never_shakes_hands_times_out() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream = format!("rediss://{}", mute.local_addr().unwrap());
    // The client's own deadline, which gives another reason, is a quarter longer than this.
    let proxy = Proxy::launch("[limits]\nconnect_timeout = '4s'", &["--upstream", &upstream]);
    assert!(proxy.connect().rest().ends_with("no answer in 4s¶"));
}

#[track_caller]
fn assert_guards(proxy: &Proxy) {
    let replies = proxy.connect().pipeline(&["SET a 1", "FLUSHALL", "KEYS *"]);
    assert!(replies[1].starts_with("-NOPERM respguard[flush]"), "{replies:?}");
    assert_eq!(replies[2], "*1¶$1¶a¶");
}
