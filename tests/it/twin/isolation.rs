//! What one client does or receives reaches no other.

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
    let are_right = twin(&[], "workers = 1\n[limits]\nclient_buffer = '2mb'", |server, app| {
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
