//! Real Sentinels in front of real servers.

mod discovery;

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_failover_under_load_mixes_up_nothing() {
    needs_all_rights();
    let app = "user app on >secret ~* +@all";
    let primary = Server::start(&[app, "repl-diskless-sync-delay 0"]);
    let replica = Server::start(&[app, &format!("replicaof 127.0.0.1 {}", primary.port)]);
    eventually("the replica is in step", || replica.info("master_link_status") == "up");
    let quick =
        ["sentinel down-after-milliseconds main 1000", "sentinel failover-timeout main 2000"];
    let sentinels = [(); 3].map(|()| sentinel(&primary, &quick));
    for sentinel in &sentinels {
        eventually("the Sentinels have met", || {
            sentinel.call("INFO sentinel").contains("slaves=1,sentinels=3")
        });
    }
    let mut proxy = Proxy::launch(&config(&sentinels.each_ref().map(Server::address)), &[]);

    let (done, answered) = (AtomicBool::new(false), [(); 4].map(|()| AtomicU64::new(0)));
    let _still_connected: Vec<_> = thread::scope(|scope| {
        let (address, done) = (&proxy.address, &done);
        let clients: Vec<_> = (answered.iter().enumerate())
            .map(|(id, answered)| scope.spawn(move || count(address, id, answered, done)))
            .collect();
        let stop = SetOnDrop(done);
        let all_progress = || {
            for answered in &answered {
                let goal = answered.load(Relaxed) + 200;
                counts_up_to(goal, "each client gets on", || answered.load(Relaxed));
            }
        };
        all_progress();
        // A frozen primary closes nothing, so only the proxy can free its clients.
        primary.signal(Signal::STOP);
        proxy.logged(&format!("is at {}", replica.address()));
        all_progress();
        primary.signal(Signal::CONT);
        all_progress();
        drop(stop);
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });

    let apps = |server: &Server| server.call("CLIENT LIST").matches("user=app").count();
    eventually("the old primary has no clients", || apps(&primary) == 0);
    assert!(apps(&replica) >= 4);
    proxy.stop(Signal::KILL);
    eventually("every client's connection has gone with the proxy", || apps(&replica) == 0);
}

#[test]
fn clients_are_told_why_until_a_sentinel_answers() {
    needs_all_rights();
    let port = free_port();
    let proxy = Proxy::launch(&config(&[format!("127.0.0.1:{port}")]), &[]);
    let refusal = proxy.connect().reply();
    assert!(
        refusal.starts_with("-ERR respguard[upstream]: no Sentinel has named the primary \"main\"")
    );
    eventually("it says which", || proxy.connect().reply().contains(&format!("127.0.0.1:{port}")));

    let primary = Server::start(&[]);
    let mut sentinel = sentinel_on(port, &primary, &[]);
    eventually("the primary is found", || reaches(&proxy, &primary));

    let mut client = proxy.connect();
    sentinel.stop(Signal::KILL);
    eventually("the loss is noticed", || proxy.log().matches("\"Sentinel 127").count() > 1);
    assert_eq!(client.call("PING"), "+PONG¶");
    assert!(reaches(&proxy, &primary));
}

#[test]
fn the_latest_epoch_beats_stale_dead_and_frozen_sentinels() {
    needs_all_rights();
    let (old, new) = (Server::start(&[]), Server::start(&[]));
    let (stale, frozen) = (sentinel(&old, &[]), sentinel(&old, &[]));
    let mut fresh = sentinel(&new, &["sentinel config-epoch main 7"]);
    frozen.signal(Signal::STOP);
    let dead = format!("127.0.0.1:{}", free_port());
    let addresses = [dead, frozen.address(), stale.address(), stale.address(), fresh.address()];
    let proxy = Proxy::launch(&config(&addresses), &[]);
    eventually("the new primary is chosen", || reaches(&proxy, &new));

    fresh.stop(Signal::KILL);
    proxy.logged(&format!("Sentinel {}", fresh.address()));
    let checks = new.calls("hello");
    eventually("the choice is made again", || new.calls("hello") > checks + 2);
    assert!(reaches(&proxy, &new));
}

#[test]
fn a_primary_that_turns_replica_loses_its_clients() {
    needs_all_rights();
    let primary = Server::start(&[]);
    let sentinel = sentinel(&primary, &[]);
    let proxy = Proxy::launch(&config(&[sentinel.address()]), &[]);
    eventually("the primary is found", || reaches(&proxy, &primary));
    let mut blocked = proxy.connect();
    blocked.send(&["SUBSCRIBE news"]).reply();

    primary.call(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
    assert_eq!(blocked.rest(), "");
    assert!(proxy.connect().reply().contains("is not a primary"));
    primary.call("REPLICAOF NO ONE");
    eventually("it is taken back", || reaches(&proxy, &primary));
}

#[test]
fn the_sentinels_password_is_not_the_servers() {
    needs_all_rights();
    let primary = Server::start(&["requirepass data"]);
    let sentinel = sentinel(&primary, &["sentinel auth-pass main data", "requirepass watch"]);
    let config = config(&[sentinel.address()]);
    let proxy = Proxy::launch(&format!("{config}password = 'watch'"), &[]);
    proxy.logged("is at");
    let replies = proxy.connect().pipeline(&["GET a", "AUTH data", "SET a 1", "ACL LOG"]);
    assert!(replies[0].starts_with("-NOAUTH"));
    assert_eq!(replies[1..], ["+OK¶", "+OK¶", "*0¶"]);

    let proxy = Proxy::launch(&format!("{config}password = 'guess'"), &[]);
    eventually("it says why", || {
        proxy.connect().reply().contains("AUTH was answered with WRONGPASS")
    });
    assert!(!proxy.log().contains("guess"));
}

#[test]
fn a_sentinel_as_the_upstream_hands_out_no_address() {
    needs_all_rights();
    let primary = Server::start(&[]);
    let sentinel = sentinel(&primary, &[]);
    let proxy = Proxy::start(&sentinel, "", &[]);
    proxy.logged("the upstream is a Sentinel");
    for question in ["SENTINEL GET-MASTER-ADDR-BY-NAME main", "sentinel masters"] {
        assert!(
            proxy
                .call(question)
                .starts_with("-ERR respguard[sentinel]: the upstream is a Sentinel")
        );
    }
}

/// Counts up one key until `done`, over as many connections as it takes. Returns the last of them.
fn count(address: &str, id: usize, answered: &AtomicU64, done: &AtomicBool) -> Wire {
    // A failover may lose increments, but the count never exceeds those that were sent.
    let mut ceiling = 0;
    loop {
        let mut wire = Wire::connect(address);
        let mut is_fresh = true;
        if wire.try_call("AUTH app secret").as_deref() != Some("+OK¶") {
            thread::sleep(Duration::from_millis(20));
            continue;
        }
        loop {
            if done.load(Relaxed) {
                return wire;
            }
            ceiling += 1;
            let Some(reply) = wire.try_call(&format!("INCR count:{id}")) else { break };
            if reply.starts_with("-READONLY") {
                break;
            }
            let value: u64 = reply.trim_matches([':', '¶']).parse().expect(&reply);
            assert!(value == ceiling || (is_fresh && value < ceiling), "{value} of {ceiling}");
            (ceiling, is_fresh) = (value, false);
            let Some(reply) = wire.try_call(&format!("GET count:{id}")) else { break };
            assert_eq!(reply.split('¶').nth(1), Some(&*value.to_string()));
            answered.fetch_add(1, Relaxed);
        }
    }
}

pub fn sentinel(primary: &Server, config: &[&str]) -> Server {
    sentinel_on(free_port(), primary, config)
}

fn sentinel_on(port: u16, primary: &Server, config: &[&str]) -> Server {
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", primary.port);
    Server::launch(port, &[&[&*monitor], config].concat(), &["--sentinel"])
}

pub fn config(sentinels: &[String]) -> String {
    format!("[sentinel]\nprimary = 'main'\nsentinels = {sentinels:?}\n")
}

fn reaches(proxy: &Proxy, server: &Server) -> bool {
    let info = proxy.connect().try_call("INFO server").unwrap_or_default();
    info.contains(&format!("tcp_port:{}¶", server.port))
}
