//! Real clusters, and a real cluster client.

use std::{
    collections::BTreeSet,
    fs,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
};

use redis::{
    Commands, ProtocolVersion,
    cluster::{ClusterClient, ClusterConnection},
};
use rustix::process::Signal;

use crate::support::*;

/// A key for each primary of three. Of two, the first has `KEYS[0]` and the second `KEYS[2]`.
const KEYS: [&str; 3] = ["cache:{b}", "cache:{c}", "cache:{a}"];
const POLICY: &str = "[[ttl]]\nprefix = 'cache:'\nttl = '1h'\n[audit]\npath = 'audit.jsonl'\n";

#[test]
fn a_reshard_and_two_failovers_under_a_real_client() {
    let mut cluster = Cluster::start(3, &["user app on >secret ~* +@all"]);
    let replica = cluster.add_replica(0);
    let mut proxy = guard(&cluster.nodes[0], POLICY);
    let (done, answered) = (AtomicBool::new(false), [(); 3].map(|()| AtomicU64::new(0)));
    let crashed = AtomicBool::new(false);

    let _still_connected: Vec<_> = thread::scope(|scope| {
        let (address, done, crashed) = (&proxy.address, &done, &crashed);
        let clients: Vec<_> = (KEYS.into_iter().zip(&answered))
            .map(|(key, answered)| {
                scope.spawn(move || count(address, key, answered, crashed, done))
            })
            .collect();
        let stop = SetOnDrop(done);
        let all_progress = || {
            for answered in &answered {
                let goal = answered.load(Relaxed) + 51;
                counts_up_to(goal, "each client gets on", || answered.load(Relaxed));
            }
        };
        all_progress();
        let slot = cluster.slot(KEYS[1]);
        cluster.begin_migration(slot, 1, 2);
        cluster.migrate_key(KEYS[1], 1, 2);
        all_progress();
        cluster.end_migration(slot, 1, 2);
        all_progress();
        assert!(cluster.nodes[2].calls("asking") >= 50);

        let (first, second) = (&cluster.nodes[0], &cluster.nodes[replica]);
        eventually("the replica takes over", || {
            second.call("CLUSTER FAILOVER");
            thread::sleep(std::time::Duration::from_millis(300));
            second.info("role") == "master"
        });
        eventually("the old primary follows", || first.info("master_link_status") == "up");
        all_progress();

        crashed.store(true, Relaxed);
        second.signal(Signal::KILL);
        assert_eq!(first.call("CLUSTER FAILOVER TAKEOVER"), "+OK¶");
        all_progress();
        drop(stop);
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });

    let answered: u64 = answered.iter().map(|count| count.load(Relaxed)).sum();
    eventually("every INCR is in the audit log", || audited(&proxy, "INCRBY", "ok") >= answered);
    let apps = |node: &Server| node.call("CLIENT LIST").matches("user=app").count();
    assert!(apps(&cluster.nodes[0]) > 0 && apps(&cluster.nodes[2]) > 0);
    proxy.stop(Signal::KILL);
    for node in &cluster.nodes[..3] {
        eventually("every client's connection has gone with the proxy", || apps(node) == 0);
    }
}

#[test]
fn no_reply_names_a_real_node() {
    needs_all_rights();
    let mut cluster = Cluster::start(2, &[]);
    cluster.add_replica(0);
    let proxy = guard(&cluster.nodes[0], "announce = 'guard.test'");
    let mut questions = ["NODES", "SLOTS"].map(str::to_owned).to_vec();
    questions.extend(["REPLICAS", "SLAVES"].map(|word| format!("{word} {}", cluster.id(0))));
    let has_names = cluster.nodes[0].is_at_least(7, 0);
    questions.extend(has_names.then(|| "SHARDS".to_owned()));
    let endpoints = if has_names { &["ip", "hostname", "unknown-endpoint"][..] } else { &["ip"] };
    for endpoint in endpoints {
        for node in &cluster.nodes {
            node.call("CONFIG SET cluster-announce-hostname localhost");
            node.call(&format!("CONFIG SET cluster-preferred-endpoint-type {endpoint}"));
        }
        eventually("the names have spread", || {
            !has_names || cluster.nodes[0].call("CLUSTER NODES").matches("localhost").count() == 3
        });
        for protocol in ["HELLO 2", "HELLO 3"] {
            let mut client = proxy.connect();
            client.call(protocol);
            let mut lines: Vec<_> =
                questions.iter().map(|words| format!("CLUSTER {words}")).collect();
            lines.push(format!("GET {}", KEYS[2]));
            let mut replies = client.pipeline(&lines);
            replies.extend(client.pipeline(&["MULTI", "CLUSTER SLOTS", "EXEC"]).pop());
            for reply in replies {
                let ports = cluster
                    .nodes
                    .iter()
                    .flat_map(|node| [format!(":{}¶", node.port), format!(":{}@", node.port)]);
                let mut real = ports.chain(["127.0.0.1".into(), "localhost".into()]);
                assert!(
                    reply.contains("guard.test") && !real.any(|real| reply.contains(&real)),
                    "{reply}"
                );
            }
            let moved = client.call(&format!("GET {}", KEYS[2])).replace("guard.test", "127.0.0.1");
            assert_eq!(follow(&moved).call(&format!("GET {}", KEYS[2])), "$-1¶");
        }
    }
}

#[test]
fn rules_ttls_and_audit_hold_on_every_node_and_during_a_migration() {
    needs_all_rights();
    let cluster = Cluster::start(3, &[]);
    let proxy = guard(&cluster.nodes[0], POLICY);
    for (index, key) in KEYS.into_iter().enumerate() {
        let mut client = Wire::connect(&address_of(&proxy, &cluster.id(index)));
        assert!(client.call("FLUSHALL").starts_with("-NOPERM respguard[flush]"));
        assert_eq!(client.call(&format!("HSET {key} f v")), ":1¶");
        assert_eq!(client.call("KEYS *"), format!("*1¶$9¶{key}¶"));
        let node = &cluster.nodes[index];
        assert!(node.connect().integer(&format!("TTL {key}")) > 3000);
        assert_eq!((node.calls("flushall"), node.calls("keys")), (0, 0));
    }

    cluster.begin_migration(cluster.slot(KEYS[0]), 0, 1);
    let ask = proxy.call("HSET cache:{b}:1 f v");
    assert!(ask.starts_with("-ASK "), "{ask}");
    let mut client = follow(&ask);
    client.pipeline(&["ASKING", "HSET cache:{b}:1 f v", "ASKING", "SET cache:{b}:2 v"]);
    client.pipeline(&["ASKING", "MULTI", "INCR cache:{b}:3", "EXEC"]);
    assert!(client.pipeline(&["ASKING", "FLUSHDB"])[1].starts_with("-NOPERM respguard[flush]"));
    assert!(client.call("GET cache:{b}:2").starts_with("-MOVED"), "ASKING outlived its command");
    for number in 1..=3 {
        let mut target = cluster.nodes[1].connect();
        eventually(&format!("key {number} has its TTL"), || {
            target.call("ASKING");
            target.integer(&format!("TTL cache:{{b}}:{number}")) > 3000
        });
    }
    eventually("all is audited", || {
        (audited(&proxy, "HSET", "ok"), audited(&proxy, "HSET", "ASK")) == (4, 1)
    });
}

#[test]
fn proxies_agree_on_ports_whenever_they_started() {
    let mut cluster = Cluster::start(2, &[]);
    // With as many ports as nodes, most runs have a collision.
    let config = format!("[cluster]\nports = '{}'", free_ports(4));
    let listen_on = |host: &str, seed: &Server| Proxy::start(seed, &config, &["--listen", host]);
    let early = listen_on("127.0.0.1:0", &cluster.nodes[0]);
    early.call("CLUSTER NODES");
    cluster.add_node();
    cluster.add_node();
    let late = listen_on("[::1]:0", &cluster.nodes[3]);
    for index in 0..4 {
        let id = cluster.id(index);
        let address = address_of(&early, &id);
        assert_eq!(address_of(&late, &id), address.replace("127.0.0.1", "::1"));
        assert!(Wire::connect(&address).call("CLUSTER MYID").contains(&id));
    }
    cluster.add_node();
    assert!(early.call("CLUSTER NODES").starts_with("-ERR respguard[cluster]: a node has no port"));
}

#[test]
fn ports_follow_the_nodes_and_the_main_port_outlives_the_seed() {
    let mut cluster = Cluster::start(2, &[]);
    let mut proxy = guard(&cluster.nodes[0], "");
    let guest = cluster.add_node();
    proxy.logged(&format!("leads to node {}", cluster.nodes[guest].address()));
    let (id, other) = (cluster.id(guest), address_of(&proxy, &cluster.id(1)));
    let address = address_of(&proxy, &id);
    drop(cluster.nodes.pop());
    assert_eq!(Wire::connect(&address).rest(), "", "a dead node's port just hangs up");
    cluster.nodes.iter().for_each(|node| _ = node.call(&format!("CLUSTER FORGET {id}")));
    proxy.logged("has left the cluster");
    eventually("its port closes", || Wire::try_connect(&address).is_err());

    cluster.nodes[0].stop(Signal::KILL);
    let id = cluster.id(1);
    eventually("the main port leads to the other node", || {
        proxy.connect().try_call("CLUSTER MYID").is_some_and(|reply| reply.contains(&id))
    });
    let mut busy = Wire::connect(&other);
    busy.call("MULTI");
    proxy.signal(Signal::TERM);
    eventually("a draining proxy closes the nodes' ports", || Wire::try_connect(&other).is_err());
    assert_eq!(busy.call("EXEC"), "*0¶");
    assert!(proxy.wait().success());
}

#[test]
fn a_client_of_the_main_port_stays_with_its_node_when_new_clients_go_to_another() {
    needs_all_rights();
    let cluster = Cluster::start(2, &[]);
    let proxy = guard(&cluster.nodes[0], "");
    proxy.logged(&format!("leads to node {}", cluster.nodes[1].address()));
    let (mut client, mut admin) = (proxy.connect(), cluster.nodes[0].connect());
    let (first, second) = (client.call("CLUSTER MYID"), cluster.id(1));
    admin.call("CONFIG SET maxclients 1");
    eventually("new clients reach the other node", || {
        proxy.connect().try_call("CLUSTER MYID").is_some_and(|reply| reply.contains(&second))
    });
    // A worker looks at its servers ten times a second.
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(client.call("CLUSTER MYID"), first);
}

#[test]
fn without_a_login_the_replies_are_enough() {
    let cluster = Cluster::start(2, &[]);
    cluster.nodes.iter().for_each(|node| _ = node.call("CONFIG SET requirepass secret"));
    let proxy = guard(&cluster.nodes[0], "");
    proxy.logged("answered with NOAUTH");
    let replies = proxy.connect().pipeline(&["AUTH secret", &format!("GET {}", KEYS[2])]);
    let replies = follow(&replies[1]).pipeline(&["AUTH secret", &format!("INCR {}", KEYS[2])]);
    assert_eq!(replies, ["+OK¶", ":1¶"]);

    let proxy = guard(&cluster.nodes[0], "password = 'secret'");
    proxy.logged(&format!("leads to node {}", cluster.nodes[1].address()));
    assert!(proxy.call("GET a").starts_with("-NOAUTH"));
}

#[test]
fn a_script_cannot_redirect_the_proxy_to_another_server() {
    needs_all_rights();
    let (cluster, outsider) = (Cluster::start(1, &[]), Server::start(&[]));
    let proxy = guard(&cluster.nodes[0], "");
    let moved =
        proxy.call(&format!("EVAL 'return {{err=ARGV[1]}}' 0 'MOVED 1 {}'", outsider.address()));
    if let Ok(mut client) = Wire::try_connect(target(&moved)) {
        assert_ne!(client.try_call("PING").as_deref(), Some("+PONG¶"));
    }
    proxy.logged("does not prove to be a node");
    assert_eq!(outsider.info("total_connections_received"), "1");
}

#[test]
fn without_a_login_a_redirection_is_confirmed_with_the_clients_rights() {
    let (cluster, outsider) = (Cluster::start(2, &[]), Server::start(&["requirepass secret"]));
    for node in &cluster.nodes {
        let slots = if node.is_at_least(7, 0) { "+cluster|slots" } else { "+cluster" };
        node.call(&format!("ACL SETUSER app on >secret ~* +get +eval {slots}"));
        node.call("ACL SETUSER default >operator");
    }
    let proxy = guard(&cluster.nodes[0], "");
    let forged = format!("EVAL 'return {{err=ARGV[1]}}' 0 'MOVED 1 {}'", outsider.address());
    let real = format!("GET {}", KEYS[2]);
    let replies = proxy.connect().pipeline(&["AUTH app secret", &real, &forged]);
    assert_eq!(follow(&replies[1]).pipeline(&["AUTH app secret", &real]), ["+OK¶", "$-1¶"]);
    if let Ok(mut client) = Wire::try_connect(target(&replies[2])) {
        assert_ne!(client.try_call("AUTH secret").as_deref(), Some("+OK¶"));
    }
    proxy.logged("does not prove to be a node");
}

#[test]
fn without_the_section_a_cluster_is_explained_and_not_exposed() {
    let cluster = Cluster::start(2, &[]);
    let proxy = Proxy::start(&cluster.nodes[0], "", &[]);
    proxy.logged("the upstream is a cluster node");
    let lines = ["CLUSTER SLOTS", "CLUSTER NODES", &format!("GET {}", KEYS[2])];
    let replies: BTreeSet<_> = proxy.connect().pipeline(&lines).into_iter().collect();
    assert!(replies.len() == 1 && replies.first().unwrap().contains("Add a [cluster] section"));
}

#[test]
fn a_standalone_servers_errors_pass_unchanged() {
    let (server, proxy) = start("");
    for line in
        ["CLUSTER SLOTS", "SENTINEL MASTERS", "EVAL 'return {err=ARGV[1]}' 0 'ASK me later'"]
    {
        assert_eq!(proxy.call(line), server.call(line));
    }
    guard(&server, "").logged("needs an upstream with cluster-enabled");
}

#[test]
fn a_replica_does_not_redirect_round_the_proxy() {
    let primary = Server::start(&[]);
    let replica = Server::start(&[&format!("replicaof 127.0.0.1 {}", primary.port)]);
    let proxy = Proxy::start(&replica, "", &[]);
    // Valkey answers with REDIRECT, and Redis with its own READONLY.
    let replies = proxy.connect().pipeline(&["CLIENT CAPA redirect", "SET a 1"]);
    assert!(replies[1].starts_with("-READONLY "), "{replies:?}");
}

#[test]
fn idle_clients_of_a_nodes_port_leave_a_connection_for_the_main_port() {
    let cluster = Cluster::start(1, &[]);
    let proxy = guard(&cluster.nodes[0], "[limits]\nupstream_connections = 2");
    let node = address_of(&proxy, payload(&proxy.call("CLUSTER MYID")));
    let mut idle = [(); 4].map(|()| Wire::connect(&node));
    for _ in 0..2 {
        idle.iter_mut().for_each(|client| assert_eq!(client.call("GET k"), "$-1¶"));
        assert_eq!(proxy.call("GET k"), "$-1¶");
    }
}

/// Counts up one key until `done`, and returns the connection.
fn count(
    seed: &str,
    key: &str,
    answered: &AtomicU64,
    crashed: &AtomicBool,
    done: &AtomicBool,
) -> ClusterConnection {
    let protocol = if key == KEYS[2] { ProtocolVersion::RESP3 } else { ProtocolVersion::RESP2 };
    let client = ClusterClient::builder([format!("redis://app:secret@{seed}")]);
    let client = client.use_protocol(protocol).min_retry_wait(10).max_retry_wait(100);
    let client = client.retries(10).connection_timeout(PATIENCE).build().unwrap();
    let mut connection = client.get_connection().unwrap();
    let (mut last, mut has_slipped) = (0, false);
    while !done.load(Relaxed) {
        let value: u64 = match connection.incr(key, 1) {
            Ok(value) => value,
            // This client never looks for a dead node's successor by itself, with or without a proxy.
            Err(_) if crashed.load(Relaxed) => {
                connection = client.get_connection().unwrap_or(connection);
                continue;
            }
            Err(error) => panic!("{error}"),
        };
        // A crash may lose increments, and the client itself repeats the one that was in flight.
        if value != last + 1 {
            let is_excused = key == KEYS[0] && crashed.load(Relaxed) && !has_slipped;
            assert!(is_excused && value <= last + 2, "{key} went from {last} to {value}");
            has_slipped = true;
        }
        last = value;
        answered.fetch_add(1, Relaxed);
    }
    assert_eq!(connection.get::<_, u64>(key).unwrap(), last);
    // A TTL that was lost with its primary, or refused by it, comes with a later write.
    eventually("the counter has its TTL", || {
        assert_eq!(connection.incr::<_, _, u64>(key, 0).unwrap(), last);
        connection.ttl::<_, i64>(key).unwrap() > 3000
    });
    connection
}

/// `more` continues the `[cluster]` section.
fn guard(seed: &Server, more: &str) -> Proxy {
    Proxy::start(seed, &format!("[cluster]\nports = '{}'\n{more}", free_ports(50)), &[])
}

/// Where the proxy says that a node is.
fn address_of(proxy: &Proxy, id: &str) -> String {
    let nodes = proxy.call("CLUSTER NODES");
    let line = nodes.split(['\n', '¶']).find(|line| line.starts_with(id)).expect(&nodes);
    line.split([' ', '@']).nth(1).unwrap().to_owned()
}

fn target(redirection: &str) -> &str {
    redirection.trim_end_matches('¶').rsplit(' ').next().unwrap()
}

fn follow(redirection: &str) -> Wire {
    Wire::try_connect(target(redirection)).expect(redirection)
}

fn audited(proxy: &Proxy, command: &str, outcome: &str) -> u64 {
    let log = fs::read_to_string(proxy.path("audit.jsonl")).unwrap();
    let (command, outcome) =
        (format!("\"cmd\":\"{command}\""), format!("\"outcome\":\"{outcome}\""));
    log.lines().filter(|line| line.contains(&command) && line.contains(&outcome)).count() as u64
}

#[test]
fn every_listing_gives_the_same_ports_when_nodes_have_no_endpoint() {
    if !Server::start(&[]).is_at_least(7, 0) {
        return;
    }
    let cluster = Cluster::start(2, &["cluster-preferred-endpoint-type unknown-endpoint"]);
    let upstream = format!("localhost:{}", cluster.nodes[0].port);
    let config = format!("[cluster]\nports = '{}'", free_ports(50));
    let proxy = Proxy::launch(&config, &["--upstream", &upstream]);
    let slots = proxy.call("CLUSTER SLOTS");
    let nodes = proxy.call("CLUSTER NODES");
    let ports: Vec<_> = nodes.lines().filter_map(|line| line.split([':', '@']).nth(1)).collect();
    assert_eq!(ports.len(), 2);
    assert!(ports.iter().all(|port| slots.contains(&format!("¶:{port}¶"))), "{slots}\n{nodes}");
}
