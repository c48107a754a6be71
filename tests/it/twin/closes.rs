//! The server decides who is closed, and who is not.

use std::{thread, time::Duration};

use rustix::process::Signal;

use super::harness::*;
use crate::support::*;

/// This user may not ask for the server's `timeout`.
const USER: &str = "user app on >pw ~* &* +@all -config";
const LOGIN: &str = "AUTH app pw";

/// Long enough for a client's own connection to look idle.
const A_WHILE: Duration = Duration::from_millis(1200);

const TIMEOUT: &str = "timeout 2";
const PAST_THE_TIMEOUT: Duration = Duration::from_secs(4);

/// The command that closes the connection with this name.
fn kill_named(server: &Server, name: &str) -> String {
    let (clients, name) = (server.call("CLIENT LIST"), format!(" name={name} "));
    let line = payload(&clients).lines().find(|line| line.contains(&name)).unwrap();
    format!("CLIENT KILL ID {}", line.split(['=', ' ']).nth(1).unwrap())
}

fn replica_of(server: &Server) -> Server {
    let replica = Server::start(&[&format!("replicaof 127.0.0.1 {}", server.port)]);
    eventually("the replica follows", || replica.info("master_link_status") == "up");
    replica
}

#[test]
fn killing_or_deleting_a_user_closes_its_busy_clients() {
    for order in ["CLIENT KILL USER app", "ACL DELUSER app"] {
        let replies = twin(&[USER], "", |server, app| {
            let mut bystander = app.client(&["PING"]);
            let mut clients = [(); 4].map(|()| app.client(&[LOGIN]));
            app.keep_busy(&mut clients, &["GET k", "DEL none"], A_WHILE);
            server.call(order);
            assert_eq!(bystander.call("PING"), "+PONG¶");
            clients.map(|mut client| client.try_call("GET k"))
        });
        assert_eq!(replies, [const { None }; 4], "{order}");
    }
}

#[test]
fn killing_one_busy_client_closes_it_and_no_other() {
    let outcome = twin(&[USER], "", |server, app| {
        let mut clients = ["doomed", "spared"]
            .map(|name| app.client(&[LOGIN, &format!("CLIENT SETNAME {name}")]));
        app.keep_busy(&mut clients, &["GET k", "DEL none"], A_WHILE);
        server.call(&kill_named(server, "doomed"));
        [clients[0].rest(), clients[1].call("INCR n")]
    });
    assert_eq!(outcome, ["", ":1¶"]);
}

#[test]
fn the_servers_timeout_closes_clients_that_have_gone_idle() {
    let rests = twin(&[USER, TIMEOUT], "", |_, app| {
        let _spared = app.client(&["SUBSCRIBE news"]);
        let [first, second] = app.busy_clients(&[LOGIN], &["GET k"]);
        [first, second, app.client(&["PING"]), app.connect()].map(|mut client| client.rest())
    });
    assert_eq!(rests, [""; 4]);
}

#[test]
fn the_servers_timeout_spares_busy_blocked_and_subscribed_clients() {
    let replies = twin(&[USER, TIMEOUT], "", |server, app| {
        let (mut subscriber, mut consumer) = (app.client(&["SUBSCRIBE news"]), app.connect());
        consumer.send(&["BLPOP jobs 0"]);
        let mut busy = [(); 2].map(|()| app.client(&[LOGIN, "SELECT 0"]));
        app.keep_busy(&mut busy, &["GET k", "DEL none"], PAST_THE_TIMEOUT);
        // Redis can time a client out between unblocking it and writing its reply.
        assert_eq!(server.call("CONFIG SET timeout 0"), "+OK¶");
        busy[0].call("PUBLISH news a");
        busy[1].call("RPUSH jobs b");
        [subscriber.reply(), consumer.reply()]
    });
    assert_eq!(replies, ["*3¶$7¶message¶$4¶news¶$1¶a¶", "*2¶$4¶jobs¶$1¶b¶"]);
}

#[test]
fn wait_counts_the_replica_for_clients_that_read_for_longer_than_the_servers_timeout() {
    let replies = twin(&[TIMEOUT, "repl-diskless-sync-delay 0"], "", |server, app| {
        let _replica = replica_of(server);
        let mut clients = [(); 2].map(|()| app.client(&["SET k v"]));
        app.keep_busy(&mut clients, &["GET k"], PAST_THE_TIMEOUT);
        let lines = ["EVAL \"redis.call('SET', KEYS[1], 1)\" 1 k", "WAIT 1 0"];
        clients.iter_mut().for_each(|client| _ = client.send(&lines));
        clients.map(|mut client| client.replies(2).concat())
    });
    assert_eq!(replies, ["$-1¶:1¶"; 2]);
}

#[test]
fn wait_counts_writes_that_took_a_lane_longer_ago_than_the_servers_timeout() {
    let replies = twin(&[TIMEOUT, "repl-diskless-sync-delay 0"], "", |server, app| {
        let _replica = replica_of(server);
        let mut clients: [_; 2] = app.busy_clients(&[], &["SET k v"]);
        app.keep_busy(&mut clients, &["GET k"], PAST_THE_TIMEOUT);
        clients.iter_mut().for_each(|client| _ = client.send(&["WAIT 1 0"]));
        clients.map(|mut client| client.reply())
    });
    assert_eq!(replies, [":1¶"; 2]);
}

#[test]
fn the_servers_timeout_spares_clients_whose_commands_a_pause_holds() {
    for (mode, pause) in [("WRITE", PAST_THE_TIMEOUT * 10), ("ALL", PAST_THE_TIMEOUT)] {
        let replies = twin(&[TIMEOUT], "", |server, app| {
            let mut clients: [_; 2] = app.busy_clients(&[], &["DEL none"]);
            server.call(&format!("CLIENT PAUSE {} {mode}", pause.as_millis()));
            app.at_once(|| clients.iter_mut().for_each(|client| _ = client.send(&["SET k v"])));
            if mode == "WRITE" {
                thread::sleep(PAST_THE_TIMEOUT);
                // Redis can time a held client out if another's command meets the end of the pause.
                let lifted = server.connect().pipeline(&["CONFIG SET timeout 0", "CLIENT UNPAUSE"]);
                assert_eq!(lifted, ["+OK¶"; 2]);
            }
            clients.map(|mut client| client.reply() + &client.call("PING"))
        });
        assert_eq!(replies, ["+OK¶+PONG¶"; 2], "{mode}");
    }
}

#[test]
fn killing_a_client_drops_its_write_that_a_pause_holds() {
    let outcome = twin(&[], "", |server, app| {
        let mut clients = [app.client(&["CLIENT SETNAME doomed"]), app.connect()];
        app.keep_busy(&mut clients, &["DEL none"], Duration::ZERO);
        server.call("CLIENT PAUSE 20000 WRITE");
        clients[0].send(&["INCR n"]);
        eventually("the pause holds the write", || blocked(server) == 1);
        server.call(&kill_named(server, "doomed"));
        eventually("the write is dropped", || blocked(server) == 0);
        server.call("CLIENT UNPAUSE");
        [clients[0].rest(), clients[1].call("INCR n")]
    });
    assert_eq!(outcome, ["", ":1¶"]);
}

/// A client whose writes took a lane, and that now watches `k` and waits for a replica in vain.
fn watching_and_waiting(app: &Endpoint, time: Duration) -> Wire {
    let mut clients = [app.client(&[LOGIN, "CLIENT SETNAME watcher"]), app.client(&[LOGIN])];
    app.keep_busy(&mut clients, &["SET k 0"], Duration::ZERO);
    let [mut watcher, _] = clients;
    watcher.call("WATCH k");
    watcher.send(&[format!("WAIT 1 {}", time.as_millis())]);
    watcher
}

/// Changes the watched key, and returns the reply to EXEC unless the client is closed.
fn exec_after_a_change(server: &Server, mut watcher: Wire) -> Option<String> {
    server.call("SET k theirs");
    watcher.frame()?;
    watcher.try_call("MULTI")?;
    watcher.try_call("SET k mine")?;
    watcher.try_call("EXEC")
}

#[test]
fn a_client_that_is_killed_during_wait_does_not_go_on_without_its_watch() {
    let exec = twin(&[USER], "", |server, app| {
        let watcher = watching_and_waiting(app, 2 * A_WHILE);
        thread::sleep(A_WHILE);
        // The script delays the server, so that a question to a lane is open when the kill comes.
        let delay = "EVAL \"for i = 1, 1e7 do end\" 0".to_owned();
        server.connect().pipeline(&[delay, kill_named(server, "watcher")]);
        exec_after_a_change(server, watcher)
    });
    assert_eq!(exec, None);
}

#[test]
fn a_watch_lasts_through_a_wait_that_is_longer_than_the_servers_timeout() {
    let exec = twin(&[USER, TIMEOUT], "", |server, app| {
        exec_after_a_change(server, watching_and_waiting(app, PAST_THE_TIMEOUT))
    });
    assert_eq!(exec.as_deref(), Some("*-1¶"));
}

#[test]
fn a_server_that_stops_closes_its_busy_clients() {
    let rests = twin(&[], "", |server, app| {
        let mut clients = [(); 3].map(|()| app.connect());
        app.keep_busy(&mut clients, &["GET k", "DEL none"], A_WHILE);
        server.signal(Signal::KILL);
        clients.map(|mut client| client.rest())
    });
    assert_eq!(rests, [""; 3]);
}

#[test]
fn the_timeout_spares_a_client_whose_request_is_still_arriving() {
    let reply = twin(&[TIMEOUT], "", |_, app| {
        let mut client = app.client(&["PING"]);
        for piece in encode(&[format!("SET k {}", "v".repeat(1000))]).chunks(100) {
            client.write(piece);
            thread::sleep(PAST_THE_TIMEOUT / 10);
        }
        client.reply()
    });
    assert_eq!(reply, "+OK¶");
}

#[test]
fn a_pipeline_that_the_proxy_must_pause_may_be_longer_than_its_buffer() {
    let config = "[limits]\nclient_buffer = '4mb'\nrequest = '1mb'";
    let length = twin(&[], config, |server, app| {
        let mut client = app.client(&["PING"]);
        let mut lines = vec![format!("RPUSH list {}", "v".repeat(1000)); 20];
        lines.push("SELECT 0".into());
        client.write(&encode(&lines).repeat(1000)).replies(21_000);
        server.call("LLEN list")
    });
    assert_eq!(length, ":20000¶");
}
