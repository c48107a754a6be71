//! Internal commands that meet a server which is busy with a script.

use crate::support::*;

const POLICY: &str = "[[ttl]]\nprefix = 'c:'\nttl = '1h'\n";

struct Setup {
    server: Server,
    proxy: Proxy,
    admin: Wire,
    _script_runner: Wire,
}

impl Setup {
    /// An endless script starts as soon as something is pushed to the list `go`.
    fn start() -> Self {
        let server = Server::start(&["lua-time-limit 10"]);
        let proxy = Proxy::start(&server, POLICY, &[]);
        let (admin, mut script_runner) = (server.connect(), server.connect());
        script_runner.send(&["BLPOP go 0", "EVAL 'while true do end' 0"]);
        eventually("the script waits", || server.info("blocked_clients") == "1");
        Self { server, proxy, admin, _script_runner: script_runner }
    }

    /// Waits for some refusals of `client`, so that what others have sent meets the script too.
    fn kill_script(&mut self, client: &mut Wire) {
        let refused = (0..).filter(|_| client.call("GET k").starts_with("-BUSY"));
        refused.take(10).for_each(drop);
        assert_eq!(self.admin.call("SCRIPT KILL"), "+OK¶");
        eventually("the script has ended", || self.admin.call("PING") == "+PONG¶");
    }

    fn client(&self) -> Wire {
        let mut client = self.proxy.connect();
        client.call("PING");
        client
    }

    fn ttl(&self, key: &str) -> i64 {
        self.server.connect().integer(&format!("TTL {key}"))
    }
}

#[test]
fn a_write_just_before_the_script_still_gets_its_ttl() {
    let mut setup = Setup::start();
    let (mut client, mut other) = (setup.client(), setup.client());
    assert_eq!(client.pipeline(&["LPUSH go x", "HSET c:k f v"]), [":1¶", ":1¶"]);
    setup.kill_script(&mut other);
    eventually("the key has its TTL", || setup.ttl("c:k") > 3500);
}

#[test]
fn a_key_that_is_renamed_just_before_the_script_does_not_keep_the_policys_ttl() {
    let mut setup = Setup::start();
    let (mut client, mut other) = (setup.client(), setup.client());
    client.call("SET c:k v");
    client.send(&["LPUSH go x", "RENAME c:k kept"]);
    setup.kill_script(&mut other);
    assert_eq!(client.replies(2), [":1¶", "+OK¶"]);
    assert_eq!(setup.ttl("kept"), -1);
}

#[test]
fn a_client_with_replies_off_goes_on_once_the_script_has_ended() {
    for needs_internal_command in ["RENAME c:k kept", "NOSUCHCOMMAND k"] {
        let mut setup = Setup::start();
        let (mut client, mut other) = (setup.client(), setup.client());
        client.send(&["CLIENT REPLY OFF", "SET c:k v"]);
        eventually("replies are off", || setup.ttl("c:k") > 0);
        setup.admin.call("LPUSH go x");
        eventually("the server is busy", || other.call("GET k").starts_with("-BUSY"));
        client.send(&[needs_internal_command]);
        setup.kill_script(&mut other);
        client.send(&["SET later v", "CLIENT REPLY ON", "GET later"]);
        assert_eq!(client.replies(2), ["+OK¶", "$1¶v¶"], "{needs_internal_command}");
    }
}

#[test]
fn a_slow_reply_is_not_taken_for_a_refusal_while_replies_are_off() {
    let (server, proxy) = start(POLICY);
    let mut client = proxy.connect();
    client.call("SET c:k v");
    client.send(&["CLIENT REPLY OFF", "SET ready 1"]);
    eventually("replies are off", || server.call("EXISTS ready") == ":1¶");
    server.call("CLIENT PAUSE 2500 WRITE");
    client.send(&["RENAME c:k kept", "CLIENT REPLY ON", "TTL kept"]);
    assert_eq!(client.replies(2), ["+OK¶", ":-1¶"]);
}
