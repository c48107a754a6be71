//! Several proxies behind a load balancer, on the narrow range of ports of `deploy/cluster`.

use std::{
    io,
    net::{Shutdown, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use redis::{Commands, cluster::ClusterClient};
use rustix::process::Signal;

use crate::support::*;

const PORTS: u16 = 16;
const BALANCER: &str = "127.0.0.1";
const PROXIES: [&str; 3] = ["127.0.0.2", "127.0.0.3", "127.0.0.4"];
/// A primary that loses its last slot would otherwise become a replica.
const STAYS_PRIMARY: &str = "cluster-allow-replica-migration no";
/// The first is in the lower half of the slots, and the second in the upper half.
const KEYS: [&str; 2] = ["{b}", "{a}"];

#[test]
fn the_proxies_agree_through_a_collision_a_reshard_a_failover_and_a_restart() {
    let lower_ports: Vec<_> = (0..PORTS * 8).map(|_| free_port()).collect();
    let mut cluster = Cluster::start(2, &[STAYS_PRIMARY]);
    let (seed, range) = (free_port(), free_ports(PORTS));
    let first: u16 = range.split('-').next().unwrap().parse().unwrap();
    let config = format!("[cluster]\nports = '{range}'\nannounce = '{BALANCER}'");
    let start = |host: &str, node: &Server| {
        Proxy::start(node, &config, &["--listen", &format!("{host}:{seed}")])
    };
    let mut proxies = PROXIES.map(|host| start(host, &cluster.nodes[1]));
    let (done, answered) = (AtomicBool::new(false), [(); 2].map(|()| AtomicU64::new(0)));

    thread::scope(|scope| {
        let (done, _stop) = (&done, SetOnDrop(&done));
        for port in (first..first + PORTS).chain([seed]) {
            let listener = TcpListener::bind((BALANCER, port)).unwrap();
            scope.spawn(move || balance(&listener, done));
        }
        for (key, answered) in KEYS.into_iter().zip(&answered) {
            scope.spawn(move || write_and_read(seed, key, answered, done));
        }
        let all_progress = || {
            for answered in &answered {
                let goal = answered.load(Relaxed) + 10;
                counts_up_to(goal, "each client gets on", || answered.load(Relaxed));
            }
        };
        all_progress();

        // The new node prefers the port of the second, and sorts before it.
        let collides = |port: &&u16| *port % PORTS == cluster.nodes[1].port % PORTS;
        let newcomer = *lower_ports.iter().find(collides).unwrap();
        cluster.nodes.push(Server::start_on(newcomer, &["cluster-enabled yes", STAYS_PRIMARY]));
        for node in &cluster.nodes[..2] {
            node.call(&format!("CLUSTER MEET 127.0.0.1 {newcomer}"));
        }
        let replica = cluster.add_replica(0);
        let ports = agreed_ports(&cluster, &proxies, &[0, 1, 2, replica]);
        let slot = cluster.slot(KEYS[1]);
        for (from, to) in [(1, 2), (2, 1)] {
            cluster.begin_migration(slot, from, to);
            cluster.migrate_key(KEYS[1], from, to);
            all_progress();
            cluster.end_migration(slot, from, to);
            all_progress();
            eventually("all nodes know the slot's owner", || {
                let moved = cluster.nodes[0].call(&format!("GET {}", KEYS[1]));
                moved.contains(&cluster.nodes[to].address())
            });
        }

        // One proxy still has a client of the node when it leaves.
        let mut straggler = Wire::connect(&format!("{}:{}", PROXIES[0], ports[2]));
        straggler.call("PING");
        let id = cluster.id(2);
        cluster.nodes[2].call("CLUSTER RESET HARD");
        cluster.nodes.iter().for_each(|node| _ = node.call(&format!("CLUSTER FORGET {id}")));
        proxies[1].logged("has left the cluster");
        agreed_ports(&cluster, &proxies, &[0, 1, replica]);
        all_progress();

        cluster.nodes[0].signal(Signal::KILL);
        assert_eq!(cluster.nodes[replica].call("CLUSTER FAILOVER TAKEOVER"), "+OK¶");
        all_progress();
        assert!(proxies[2].stop(Signal::TERM).success());
        proxies[2] = start(PROXIES[2], &cluster.nodes[replica]);
        agreed_ports(&cluster, &proxies, &[1, replica]);
        all_progress();
    });
}

/// Waits until each node has one port, which leads to it on every proxy.
fn agreed_ports(cluster: &Cluster, proxies: &[Proxy], nodes: &[usize]) -> Vec<u16> {
    let port_of = |id: &str| {
        let listed = |proxy: &Proxy| {
            let nodes = proxy.connect().try_call("CLUSTER NODES")?;
            let line = nodes.split(['\n', '¶']).find(|line| line.starts_with(id))?;
            line.split([':', '@']).nth(1)?.parse::<u16>().ok()
        };
        let port = listed(&proxies[0])?;
        let leads_there = |host: &&str| {
            let wire = Wire::try_connect(&format!("{host}:{port}")).ok();
            wire.and_then(|mut wire| wire.try_call("CLUSTER MYID"))
                .is_some_and(|it| it.contains(id))
        };
        (proxies.iter().all(|proxy| listed(proxy) == Some(port)) && PROXIES.iter().all(leads_there))
            .then_some(port)
    };
    let ids: Vec<_> = nodes.iter().map(|&node| cluster.id(node)).collect();
    let mut ports = None;
    eventually("the proxies agree", || {
        ports = ids.iter().map(|id| port_of(id)).collect();
        ports.is_some()
    });
    ports.unwrap()
}

/// Sends each connection to the same port of the next proxy, as a Kubernetes Service does.
fn balance(listener: &TcpListener, done: &AtomicBool) {
    let (port, mut hosts) = (listener.local_addr().unwrap().port(), PROXIES.into_iter().cycle());
    listener.set_nonblocking(true).unwrap();
    while !done.load(Relaxed) {
        let Ok((client, _)) = listener.accept() else {
            thread::sleep(Duration::from_millis(20));
            continue;
        };
        let Ok(proxy) = TcpStream::connect((hosts.next().unwrap(), port)) else { continue };
        for (from, to) in [(&client, &proxy), (&proxy, &client)] {
            let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || {
                _ = io::copy(&mut from, &mut to);
                _ = to.shutdown(Shutdown::Both);
            });
        }
    }
}

/// A real client that must read what it wrote. It connects again after each round, to reach every proxy.
fn write_and_read(seed: u16, key: &str, answered: &AtomicU64, done: &AtomicBool) {
    let client = ClusterClient::builder([format!("redis://{BALANCER}:{seed}")]);
    let client = client.retries(3).min_retry_wait(10).max_retry_wait(50).build().unwrap();
    let mut last_written = 0;
    while !done.load(Relaxed) {
        thread::sleep(Duration::from_millis(20));
        let Ok(mut connection) = client.get_connection() else { continue };
        for _ in 0..5 {
            last_written += 1;
            let write = connection.set::<_, _, ()>(key, last_written);
            let Ok(value) = write.and_then(|()| connection.get::<_, u64>(key)) else { break };
            // The killed primary of the first key may take its latest writes with it.
            assert!(value == last_written || (key == KEYS[0] && value < last_written), "{value}");
            answered.fetch_add(1, Relaxed);
        }
    }
}
