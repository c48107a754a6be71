//! A client that hangs up takes back a command that the server has not run.

use std::{thread, time::Duration};

use rustix::process::Signal;

use super::harness::*;
use crate::support::*;

/// Eight workers send `line` during a write pause and give up. Returns the jobs and the counter.
fn after_giving_up(line: &str) -> [i64; 2] {
    twin(&[], "", |server, app| {
        server.connect().pipeline(&["RPUSH jobs 1 2 3 4 5 6 7 8 9 10", "SET n 0"]);
        let mut workers: [_; 8] = app.busy_clients(&[], &["LPOP none", "DEL none"]);
        server.call("CLIENT PAUSE 20000 WRITE");
        app.at_once(|| workers.iter_mut().for_each(|worker| _ = worker.send(&[line])));
        eventually("the pause holds a command", || blocked(server) > 0);
        workers.iter_mut().for_each(|worker| _ = worker.half_close());
        workers.into_iter().for_each(leave);
        eventually("the server has seen them leave", || blocked(server) == 0);
        server.call("CLIENT UNPAUSE");
        ["LLEN jobs", "INCRBY n 0"].map(|line| server.connect().integer(line))
    })
}

#[test]
fn workers_that_give_up_during_a_write_pause_lose_no_job() {
    assert_eq!(after_giving_up("LPOP jobs"), [10, 0]);
}

#[test]
fn increments_that_are_given_up_during_a_write_pause_do_not_run() {
    assert_eq!(after_giving_up("INCR n"), [10, 0]);
}

#[test]
fn a_client_that_gives_up_during_a_write_pause_takes_no_other_clients_write_with_it() {
    let replies = twin(&[], "", |server, app| {
        let [mut leaver, mut stayer] = app.busy_clients(&[], &["DEL none"]);
        server.call("CLIENT PAUSE 20000 WRITE");
        app.at_once(|| {
            leaver.send(&["INCR left"]);
            stayer.send(&["INCR stayed"]);
        });
        eventually("the pause holds a command", || blocked(server) > 0);
        drop(leaver);
        app.visit(&["GET k"]);
        server.call("CLIENT UNPAUSE");
        [stayer.reply(), stayer.call("INCR stayed")]
    });
    assert_eq!(replies, [":1¶", ":2¶"]);
}

#[test]
fn clients_that_give_up_on_a_slow_server_leave_no_connection_behind() {
    let count = twin(&[], "", |server, app| {
        let mut clients: [_; 6] = app.busy_clients(&["CLIENT SETNAME app"], &["DEL none"]);
        server.signal(Signal::STOP);
        app.at_once(|| clients.iter_mut().for_each(|client| _ = client.send(&["INCR n"])));
        // A client has given up only if it has waited, and the proxy needs a moment to see it leave.
        thread::sleep(Duration::from_millis(300));
        drop(clients);
        thread::sleep(Duration::from_millis(300));
        server.signal(Signal::CONT);
        eventually("their connections end", || !server.call("CLIENT LIST").contains(" name=app "));
        server.call("INCRBY n 0")
    });
    assert_eq!(count, ":6¶");
}

#[test]
fn a_blocked_consumer_that_leaves_takes_no_job_and_its_later_commands_never_run() {
    let replies = twin(&[], "", |server, app| {
        let [mut consumer, mut producer] = app.busy_clients(&[], &["DEL none"]);
        consumer.send(&["BLPOP jobs 0", "SET late 1"]);
        eventually("the consumer waits", || blocked(server) == 1);
        drop(consumer);
        eventually("the server has seen it leave", || blocked(server) == 0);
        ["RPUSH jobs a", "LLEN jobs", "EXISTS late"].map(|line| producer.call(line))
    });
    assert_eq!(replies, [":1¶", ":1¶", ":0¶"]);
}

#[test]
fn a_busy_client_that_half_closes_still_gets_its_replies() {
    let replies = twin(&[], "", |_, app| {
        let [mut writer, mut reader] = app.busy_clients(&[], &["SET k v", "GET k"]);
        app.at_once(|| {
            writer.send(&["INCR n", "INCR n"]).half_close();
            reader.send(&["GET k", "GET none"]).half_close();
        });
        [writer.rest(), reader.rest()]
    });
    assert_eq!(replies, [":1¶:2¶", "$1¶v¶$-1¶"]);
}

#[test]
fn a_hang_up_is_noticed_behind_a_long_backlog() {
    let keys = twin(&[], "", |server, app| {
        let mut client = app.client(&["PING"]);
        server.call("CLIENT PAUSE 20000 WRITE");
        client.send(&["INCR n", "SELECT 0", &format!("SET large {}", "v".repeat(20_000_000))]);
        leave(client);
        eventually("the server has seen it leave", || blocked(server) == 0);
        server.call("CLIENT UNPAUSE");
        server.call("DBSIZE")
    });
    assert_eq!(keys, ":0¶");
}

#[test]
fn a_blocked_consumer_that_leaves_is_not_kept_by_its_pushes() {
    let replies = twin(&[], "", |server, app| {
        let mut consumer = app.client(&["HELLO 3", "SUBSCRIBE news"]);
        consumer.send(&["BLPOP jobs 0", "SELECT 0", "SET late 1"]);
        eventually("the consumer waits", || blocked(server) == 1);
        drop(consumer);
        eventually("the server has seen it leave", || {
            server.call("PUBLISH news hi");
            blocked(server) == 0
        });
        ["RPUSH jobs a", "LLEN jobs", "EXISTS late"].map(|line| server.call(line))
    });
    assert_eq!(replies, [":1¶", ":1¶", ":0¶"]);
}

#[test]
fn a_new_consumer_that_leaves_during_a_short_pause_takes_no_job() {
    let jobs = twin(&[], "", |server, app| {
        let mut admin = server.connect();
        admin.pipeline(&["RPUSH jobs a", "CLIENT PAUSE 1500 ALL"]);
        let mut consumer = app.connect();
        consumer.send(&["BLPOP jobs 0"]);
        thread::sleep(Duration::from_millis(50));
        drop(consumer);
        admin.call("PING");
        app.restart();
        admin.call("LLEN jobs")
    });
    assert_eq!(jobs, ":1¶");
}

#[test]
fn a_blocked_client_can_finish_writing_a_long_pipeline() {
    for earlier in [&["PING"][..], &[]] {
        let replies = twin(&[], "[limits]\nclient_buffer = '32mb'", |server, app| {
            let mut client = app.client(earlier);
            // Valkey 9 itself can stall on a long pipeline that arrives together with the BLPOP.
            client.send(&["BLPOP jobs 0"]);
            eventually("the client waits", || blocked(server) == 1);
            client.send(&["SELECT 0", &format!("SET large {}", "v".repeat(20_000_000))]);
            server.call("RPUSH jobs a");
            client.replies(3)
        });
        assert_eq!(replies, ["*2¶$4¶jobs¶$1¶a¶", "+OK¶", "+OK¶"], "{earlier:?}");
    }
}

#[test]
fn a_hang_up_behind_a_backlog_is_noticed_once_memory_is_free_again() {
    let keys = twin(&[], "[limits]\ntotal_buffer = '64mb'", |server, app| {
        let [mut other, mut client] = [(); 2].map(|()| app.client(&["PING"]));
        let unfinished = encode(&[format!("ECHO {}", "v".repeat(24_000_000))]);
        other.write(&unfinished[..unfinished.len() - 1]);
        server.call("CLIENT PAUSE 20000 WRITE");
        thread::scope(|scope| {
            scope.spawn(|| {
                client.send(&["INCR n", "SELECT 0", &format!("SET k {}", "v".repeat(12_000_000))]);
                leave(client);
            });
            // The proxy stops reading the client meanwhile.
            thread::sleep(Duration::from_millis(600));
            drop(other);
        });
        eventually("the server has seen it leave", || blocked(server) == 0);
        server.call("CLIENT UNPAUSE");
        server.call("DBSIZE")
    });
    assert_eq!(keys, ":0¶");
}

#[test]
fn a_blocked_consumer_that_half_closes_without_reading_takes_no_job() {
    let replies = twin(&[], "", |server, app| {
        let mut consumer = app.client(&["HELLO 3", "SUBSCRIBE c"]);
        consumer.send(&["BLPOP jobs 0"]);
        eventually("the consumer waits", || blocked(server) == 1);
        let flood = "for i = 1, 150 do redis.call('PUBLISH', 'c', string.rep('x', 100000)) end";
        server.call(&format!("EVAL \"{flood}\" 0"));
        // The sockets fill meanwhile.
        thread::sleep(Duration::from_millis(300));
        consumer.half_close();
        eventually("the server has seen it leave", || blocked(server) == 0);
        ["RPUSH jobs a", "LLEN jobs"].map(|line| server.call(line))
    });
    assert_eq!(replies, [":1¶", ":1¶"]);
}
