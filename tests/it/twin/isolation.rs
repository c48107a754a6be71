//! What one client does or receives reaches no other.

use std::{collections::BTreeSet, thread, time::Duration};

use rustix::process::Signal;

use super::harness::*;
use crate::support::*;

#[test]
fn a_librarys_error_with_a_line_break_reaches_only_the_scripts_caller() {
    let script = "EVAL \"return cjson[ARGV[1]](ARGV[2])\" 0";
    let replies = twin(&[], "", |server, app| {
        server.call("MSET b 2 c 3");
        let [mut a, mut b, mut c] =
            app.busy_clients(&[], &[&format!("{script} encode x"), "INCRBY n 0"]);
        app.at_once(|| {
            a.send(&[format!("{script} encode_keep_buffer \"x\\r\\n-y\"")]);
            b.send(&["INCRBY b 0"]);
            c.send(&["INCRBY c 0"]);
        });
        [b.reply(), c.reply()]
    });
    assert_eq!(replies, [":2¶", ":3¶"]);
}

#[test]
fn replies_that_each_fit_the_servers_output_limit_close_nobody() {
    for command in ["GETEX", "GET"] {
        let closed = twin(&["client-output-buffer-limit normal 256kb 0 0"], "", |server, app| {
            server.call("SETRANGE value 49999 x");
            let mut clients: [_; 16] =
                app.busy_clients(&[], &["GET none", &format!("{command} none")]);
            let ask = |client: &mut Wire| _ = client.send(&[format!("{command} value")]);
            app.at_once(|| clients.iter_mut().for_each(ask));
            let lengths = clients.map(|mut client| client.frame().map(|reply| reply.len()));
            lengths.iter().filter(|&&length| length != Some(50_010)).count()
        });
        assert_eq!(closed, 0, "{command}");
    }
}

#[test]
fn a_large_pop_after_many_empty_ones_arrives_whole() {
    let outcome = twin(&[], "[limits]\nclient_buffer = '4mb'", |server, app| {
        let fill = "for i = 1, 300 do redis.call('RPUSH', 'full', string.rep('x', 100000)) end";
        server.call(&format!("EVAL \"{fill}\" 0"));
        let [mut consumer, mut other] = app.busy_clients(&[], &["LPOP jobs 300", "INCRBY n 0"]);
        app.at_once(|| {
            consumer.send(&["LPOP full 300"]);
            other.send(&["INCR n"]);
        });
        (other.reply(), consumer.frame().map(|reply| reply.len()))
    });
    assert_eq!(outcome, (":1¶".into(), Some(30_003_306)));
}

#[test]
fn others_get_busy_when_a_quick_script_turns_slow() {
    let script = "EVAL \"while ARGV[1] == 'slow' do end\" 0";
    let replies = twin(&["lua-time-limit 200"], "", |server, app| {
        let mut admin = server.connect();
        let lines = ["SET k v", "GET k"];
        let [mut runner, mut others @ ..] =
            app.busy_clients::<3>(&[], &[&format!("{script} quick"), lines[0], lines[1]]);
        app.at_once(|| {
            runner.send(&[format!("{script} slow")]);
            others.iter_mut().zip(lines).for_each(|(other, line)| _ = other.send(&[line]));
        });
        // These may have run before the script.
        others.iter_mut().for_each(|other| _ = other.reply());
        eventually("the server is busy", || code(&admin.call("GET k")) == "-BUSY");
        let mut ask = || [0, 1].map(|index| code(&others[index].call(lines[index])));
        let during = ask();
        admin.call("SCRIPT KILL");
        runner.reply();
        [during, ask()]
    });
    assert_eq!(replies, [["-BUSY", "-BUSY"], ["+OK¶", "$1¶v¶"]]);
}

#[test]
fn reads_go_on_while_a_write_pause_holds_a_pfcount() {
    let outcome = twin(&[], "", |server, app| {
        let [mut counter, mut reader] =
            app.busy_clients(&[], &["PFCOUNT visitors", "HGETALL h", "GET k"]);
        server.call("CLIENT PAUSE 20000 WRITE");
        app.at_once(|| {
            counter.send(&["PFCOUNT visitors"]);
            reader.send(&["HGETALL h"]);
        });
        let replies = [reader.reply(), reader.call("GET k")];
        eventually("the pause still holds the count", || blocked(server) == 1);
        server.call("CLIENT UNPAUSE");
        (replies.concat(), counter.reply())
    });
    assert_eq!(outcome, ("*0¶$-1¶".into(), ":0¶".into()));
}

#[test]
fn a_new_client_waits_out_a_pause_that_is_longer_than_the_connect_timeout() {
    let replies = twin(&[], "[limits]\nconnect_timeout = '1s'", |server, app| {
        server.call("CLIENT PAUSE 2500 ALL");
        let mut clients = [(); 3].map(|()| app.connect());
        clients.iter_mut().for_each(|client| _ = client.send(&["SET k v"]));
        clients.map(|mut client| client.reply())
    });
    assert_eq!(replies, ["+OK¶"; 3]);
}

#[test]
fn a_server_that_refuses_writes_tells_each_client_and_serves_their_reads() {
    let cases = [
        ("CONFIG SET maxmemory 1", "-OOM"),
        ("CONFIG SET min-replicas-to-write 1", "-NOREPLICAS"),
        (&format!("REPLICAOF 127.0.0.1 {}", free_port()), "-READONLY"),
    ];
    for (change, error) in cases {
        let replies = twin(&[], "", |server, app| {
            let clients: [_; 3] = app.busy_clients(&[], &["SET k v", "GET k"]);
            server.call(change);
            clients.map(|mut client| [client.call("SET k w"), client.call("GET k")])
        });
        assert!(replies.iter().all(|[set, get]| code(set) == error && get == "$1¶v¶"), "{change}");
    }
}

/// The proxy splices the middle of a long string past the session, and takes back what a reader
/// has no room for.
#[test]
fn huge_values_reach_quick_and_slow_readers_unchanged() {
    let are_right = twin(&[], "workers = 1\n[limits]\nclient_buffer = '8mb'", |server, app| {
        let mut rng = fastrand::Rng::with_seed(1);
        let values = [(); 4].map(|()| String::from_iter((0..9_000_000).map(|_| rng.lowercase())));
        let mut clients = [0, 1, 2, 3].map(|number| {
            server.call(&format!("SET k{number} {}", values[number]));
            app.client(&["PING"])
        });
        for (number, client) in clients.iter_mut().enumerate() {
            let get = format!("GET k{number}");
            client.send(&["CLIENT REPLY SKIP", &get, &get, "PING", &get]);
        }
        let check = |(client, value): (&mut Wire, &String)| {
            let whole = Some(format!("${}\r\n{value}\r\n", value.len()).into_bytes());
            client.frame() == whole && client.reply() == "+PONG¶" && client.frame() == whole
        };
        clients.iter_mut().zip(&values).all(check)
    });
    assert!(are_right);
}

#[test]
fn a_wait_that_asks_a_lane_is_answered_between_two_pushes() {
    let lengths = twin(&[], "", |server, app| {
        let [mut client, _other] = app.busy_clients(&["HELLO 3"], &["SET k v"]);
        client.call("SUBSCRIBE c");
        let flood = "for i = 1, 150 do redis.call('PUBLISH', 'c', string.rep('x', 100000)) end";
        server.call(&format!("EVAL \"{flood}\" 0"));
        // The sockets fill meanwhile, so that the proxy stops reading in the middle of a message.
        thread::sleep(Duration::from_millis(300));
        client.send(&["WAIT 0 0"]);
        thread::sleep(Duration::from_millis(100));
        // The client never catches up, since a message is published for each that it reads.
        BTreeSet::from_iter((0..300).map(|_| {
            server.call(&format!("EVAL \"{}\" 0", flood.replace("150", "1")));
            client.frame().map(|frame| frame.len())
        }))
    });
    assert_eq!(lengths, [Some(4), Some(100_035)].into());
}

#[test]
fn loaders_that_outrun_a_stalled_server_are_slowed_and_not_closed() {
    let config = "[limits]\nclient_buffer = '32mb'\ntotal_buffer = '16mb'";
    let answered = twin(&[], config, |server, app| {
        let sets = encode(&[format!("SET k {}", "v".repeat(20_000))]).repeat(498);
        // The session pauses at SELECT until the server answers.
        let bytes = [encode(&["SET k v", "SELECT 0"]), sets].concat();
        let mut loaders = [(); 12].map(|()| app.client(&["PING"]));
        server.signal(Signal::STOP);
        thread::scope(|scope| {
            let runs =
                loaders.each_mut().map(|loader| scope.spawn(|| loader.write(&bytes).replies(500)));
            thread::sleep(Duration::from_secs(1));
            server.signal(Signal::CONT);
            runs.map(|run| run.join().unwrap() == ["+OK¶"; 500])
        })
    });
    assert_eq!(answered, [true; 12]);
}

#[test]
fn many_slow_readers_of_a_huge_value_are_not_closed() {
    let lengths = twin(&[], "[limits]\ntotal_buffer = '24mb'", |server, app| {
        server.call("SETRANGE k 7999999 v");
        let mut readers = [(); 48].map(|()| app.client(&["PING"]));
        for reader in &mut readers {
            reader.send(&["GET k"]);
            // The sockets fill meanwhile.
            thread::sleep(Duration::from_millis(30));
        }
        readers.map(|mut reader| reader.frame().map(|frame| frame.len()))
    });
    assert_eq!(lengths, [Some(8_000_012); 48]);
}
