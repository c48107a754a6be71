//! Past each limit comes a quick, clear refusal, and just within it none.

use std::{thread, time::Duration};

use rustix::process::Signal;

use crate::support::*;

fn set(value_length: usize) -> String {
    format!("SET k {}", "v".repeat(value_length))
}

/// The start of a SET whose value is longer than anyone will send.
fn endless_set(sent: usize) -> Vec<u8> {
    [&b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$400000000\r\n"[..], &vec![b'v'; sent]].concat()
}

#[test]
fn clients() {
    let (_server, proxy) = start("[limits]\nclients = 2");
    let (mut first, mut second) = (proxy.connect(), proxy.connect());
    assert_eq!(proxy.connect().rest(), "-ERR max number of clients reached¶");
    proxy.logged("limits.clients");
    assert_eq!([first.call("PING"), second.call("PING")], ["+PONG¶"; 2]);
    drop(first);
    eventually("there is room again", || {
        proxy.connect().try_call("PING").as_deref() == Some("+PONG¶")
    });
}

/// The refusal comes with the header, and after the replies to what went before.
#[test]
fn the_size_of_a_request() {
    let (server, proxy) = start("[limits]\narguments = 4\nargument = '2kb'\nrequest = '3kb'");
    let value = "v".repeat(2048);
    assert_eq!(proxy.connect().pipeline(&[&set(2048), "DEL a b c"]), ["+OK¶", ":0¶"]);
    for (request, error) in [
        ("*2\r\n$4\r\nECHO\r\n$2049\r\n".into(), "invalid bulk length"),
        (
            format!("*3\r\n$3\r\nSET\r\n$2048\r\n{value}\r\n$1024\r\n"),
            "request larger than respguard's limits.request",
        ),
        (
            "*5\r\n$3\r\nDEL\r\n$1\r\na\r\n$1\r\nb\r\n$1\r\nc\r\n$1\r\n".into(),
            "more arguments than respguard's limits.arguments",
        ),
        ("x".repeat(70_000), "too big inline request"),
    ] {
        let replies = proxy.connect().write(format!("PING\r\n{request}").as_bytes()).rest();
        assert_eq!(replies, format!("+PONG¶-ERR Protocol error: {error}¶"));
    }
    assert_eq!((server.calls("set"), server.calls("del")), (1, 1));
}

#[test]
fn before_login_the_limits_are_those_of_redis() {
    let server = Server::start(&["requirepass secret"]);
    let proxy = Proxy::start(&server, "", &[]);
    for start in [&b"*11\r\n"[..], b"*2\r\n$4\r\nECHO\r\n$16385\r\n"] {
        let refusal = proxy.connect().write(start).rest();
        assert!(refusal.starts_with("-ERR Protocol error: unauthenticated "), "{refusal}");
        assert_eq!(refusal, server.connect_as_app().write(start).rest());
    }
    let mut client = proxy.connect();
    assert!(client.call(&set(16_384)).starts_with("-NOAUTH"));
    assert_eq!(client.pipeline(&["AUTH secret", &set(1 << 20)]), ["+OK¶"; 2]);
    assert_eq!(client.call("RESET"), "+RESET¶");
    assert!(client.write(b"*11\r\n").rest().contains("unauthenticated multibulk length"));
}

#[test]
fn without_a_password_the_first_request_may_be_large() {
    let (_server, proxy) = start("");
    assert_eq!(proxy.call(&set(1 << 20)), "+OK¶");
}

#[test]
fn the_buffer_of_one_client() {
    let (_server, proxy) = start("[limits]\nclient_buffer = '1mb'");
    let mut client = proxy.connect();
    assert_eq!(client.call(&set(500_000)), "+OK¶");
    assert_eq!(
        client.write(&endless_set(1 << 20)).rest(),
        "-ERR respguard[limits]: more is buffered for this client than limits.client_buffer allows¶"
    );
    proxy.logged("over limits.client_buffer");
}

#[test]
fn the_list_of_a_requests_arguments_counts_as_buffered() {
    let (_server, proxy) = start("[limits]\nclient_buffer = '1mb'");
    let request = format!("*1000000\r\n{}", "$0\r\n\r\n".repeat(80_000));
    assert!(proxy.connect().write(request.as_bytes()).rest().contains("limits.client_buffer"));
}

#[test]
fn a_reply_or_a_pipeline_may_be_larger_than_the_buffer() {
    let (server, proxy) = start("[limits]\nclient_buffer = '2mb'");
    server.call("SETRANGE big 19999999 x");
    assert!(proxy.connect().send(&["GET big"]).frame().unwrap().len() > 20_000_000);
    assert_eq!(proxy.connect().pipeline(&vec![set(10_000); 1000]), ["+OK¶"; 1000]);
}

#[test]
fn past_the_total_buffer_the_largest_client_goes() {
    let (_server, proxy) = start_with_http("[limits]\ntotal_buffer = '6mb'");
    let buffered = || proxy.metric("respguard_buffered_bytes");
    let (mut large, mut smaller) = (proxy.connect(), proxy.connect());
    large.write(&endless_set(4 << 20));
    eventually("the first request is buffered", || buffered() >= f64::from(4 << 20));
    smaller.write(&endless_set((2 << 20) + (1 << 17)));
    assert!(large.rest().contains("limits.total_buffer"));
    assert_eq!(proxy.call(&set(500_000)), "+OK¶");
    drop(smaller);
    eventually("nothing is buffered", || buffered() == 0.0);
}

#[test]
fn the_total_buffer_also_bounds_many_small_clients() {
    let config = "[limits]\ntotal_buffer = '8mb'";
    let (_server, proxy) = start_with(config, &["--workers", "2", "--http", "127.0.0.1:0"]);
    let mut modest = proxy.connect();
    assert_eq!(modest.call("PING"), "+PONG¶");
    let hoard = |_| {
        let mut client = proxy.connect();
        _ = std::io::Write::write_all(&mut client.socket, &endless_set(400_000));
        client
    };
    let _hoarders: Vec<_> = (0..200).map(hoard).collect();
    proxy.logged("over limits.total_buffer");
    eventually("most are closed", || {
        proxy.metric("respguard_buffered_bytes") <= f64::from(8 << 20)
    });
    assert!(proxy.megabytes("VmHWM") < 64, "{} MB", proxy.megabytes("VmHWM"));
    assert_eq!(modest.call(&set(1000)), "+OK¶");
}

#[test]
fn no_command_lifts_the_limits_before_login() {
    let server = Server::start(&["requirepass secret"]);
    let proxy = Proxy::start(&server, "", &[]);
    for lines in [
        &["REPLCONF x y", "RESET"][..],
        &["CLIENT REPLY OFF", "RESET"],
        &["AUTH secret", "REPLCONF x y", "RESET"],
        &["AUTH secret", "MONITOR", "RESET"],
    ] {
        let replies = proxy.connect().send(lines).write(&endless_set(0)).rest();
        assert!(replies.ends_with("unauthenticated bulk length¶"), "{lines:?}: {replies}");
    }
}

#[test]
fn a_handshake_has_a_deadline() {
    let (_server, proxy) = start("proxy_protocol = true\n[limits]\nconnect_timeout = '100ms'");
    assert_eq!(proxy.connect().write(b"PROXY TCP4").rest(), "");
    proxy.logged("a client's handshake failed: no answer in 100ms");
}

#[test]
fn an_idle_subscribed_or_blocked_client_has_no_deadline() {
    let (server, proxy) = start("[limits]\nconnect_timeout = '1s'\ndrain_timeout = '100ms'");
    let [mut silent, mut subscriber, mut blocked] = [(); 3].map(|()| proxy.connect());
    subscriber.call("SUBSCRIBE news");
    blocked.send(&["BLPOP jobs 0"]);
    eventually("the client is blocked", || server.info("blocked_clients") == "1");
    // Past every timer that the proxy has for a connection.
    server.signal(Signal::STOP);
    // More than the pool has connections for, so that some wait for the stopped server.
    let mut newcomers = [(); 4].map(|()| proxy.connect());
    thread::sleep(Duration::from_secs(6));
    server.signal(Signal::CONT);
    server.connect().pipeline(&["PUBLISH news hello", "RPUSH jobs a"]);
    assert_eq!(subscriber.reply(), "*3¶$7¶message¶$4¶news¶$5¶hello¶");
    assert_eq!(blocked.reply(), "*2¶$4¶jobs¶$1¶a¶");
    assert_eq!(silent.call("PING"), "+PONG¶");
    assert!(newcomers.iter_mut().all(|newcomer| newcomer.call("PING") == "+PONG¶"));
}

#[test]
fn open_files_are_raised_to_the_hard_limit_which_bounds_the_clients() {
    let server = Server::start(&[]);
    let proxy = with_few_descriptors(&server, "");
    proxy.logged("the limit of 120 open files allows 30 clients");
    let mut clients = [(); 30].map(|()| proxy.connect());
    assert_eq!(proxy.connect().rest(), "-ERR max number of clients reached¶");
    assert!(clients.iter_mut().all(|client| client.call("PING") == "+PONG¶"));
}

#[test]
fn clients_that_share_connections_need_one_descriptor_each() {
    let server = Server::start(&[]);
    let proxy = with_few_descriptors(&server, "[limits]\nupstream_connections = 4");
    let mut clients = Vec::new();
    for count in 1..=40 {
        clients.push(proxy.connect());
        assert_eq!(clients[count - 1].call("INCR n"), format!(":{count}¶"));
    }
}

fn with_few_descriptors(server: &Server, config: &str) -> Proxy {
    let mut shell = std::process::Command::new("sh");
    let script = r#"ulimit -Sn 40 && ulimit -Hn 120 && exec "$0" "$@""#;
    shell.args(["-c", script]).arg(respguard().get_program());
    Proxy::launch_with(shell, config, &["--upstream", &server.address()])
}
