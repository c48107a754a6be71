//! Deletes through the proxy, then restores from the folder that it wrote.

use std::thread;

use rustix::process::Signal;

use super::{
    command,
    task::{Finished, fill},
};
use crate::support::*;

const UNDO: &str = "[undo]\npath = 'undo'\nkeys = ['*']\n";

#[test]
fn a_hundred_thousand_keys_of_all_types_survive_a_killed_proxy() {
    needs_all_rights();
    // Redis 6.2 allows DEBUG, and does not know the setting.
    let has_setting = Server::start(&[]).is_at_least(7, 0);
    let server = Server::start(if has_setting { &["enable-debug-command local"] } else { &[] });
    let (mut direct, halves) = (server.connect(), [(0, 0..50_000), (7, 50_000..100_000)]);
    for (db, numbers) in halves.clone() {
        direct.call(&format!("SELECT {db}"));
        fill(&mut direct, numbers.clone().map(create));
        let expiring = numbers.step_by(5);
        fill(&mut direct, expiring.map(|n| format!("EXPIREAT {} 4102444800", name(n))));
    }
    let digest = server.call("DEBUG DIGEST");

    let mut proxies = [(); 2].map(|()| Proxy::start(&server, UNDO, &[]));
    thread::scope(|scope| {
        for (proxy, (db, numbers)) in proxies.iter().zip(halves) {
            for client in 0..4 {
                let (mut wire, numbers) = (proxy.connect(), numbers.clone());
                scope.spawn(move || {
                    wire.call(&format!("SELECT {db}"));
                    fill(&mut wire, numbers.skip(client).step_by(4).map(delete));
                });
            }
        }
    });
    proxies.iter_mut().for_each(|proxy| _ = proxy.stop(Signal::KILL));
    assert!(!server.call("INFO keyspace").contains("keys="));

    let mut restore = command(&proxies[0].path("undo"));
    restore.arg(proxies[1].path("undo")).args(["--upstream", &server.address(), "--since", "10m"]);
    Finished::run(restore.arg("--apply"), "").says(0, &["Restored 100,000 keys"]);
    assert_eq!(server.call("DEBUG DIGEST"), digest);
    assert!(server.info("db7").starts_with("keys=50000,expires=10000,"));
}

#[test]
fn a_restore_finds_the_keys_by_who_deleted_them_and_where() {
    let server = Server::start(&["user cleaner on >p ~* +@all"]);
    let proxy = Proxy::start(&server, UNDO, &[]);
    server.call("MSET wrong 1 intended 2");
    proxy.call("DEL intended");
    proxy.connect().pipeline(&["AUTH cleaner p", "CLIENT SETNAME sweep", "DEL wrong"]);
    let sender = ["--user", "cleaner", "--client", "sweep", "--addr", "127.0.0.1"];
    let mut restore = command(&proxy.path("undo"));
    restore.args(["--upstream", &server.address()]).args(sender);
    Finished::run(&mut restore, "").says(0, &["wrong  db 0  DEL at", "Would restore 1 key."]);
}

#[test]
fn keys_deleted_through_a_cluster_return_to_their_nodes() {
    needs_all_rights();
    let cluster = Cluster::start(3, &[]);
    let config = format!("{UNDO}[cluster]\nports = '{}'\n", free_ports(50));
    let proxy = Proxy::start(&cluster.nodes[0], &config, &[]);
    let client = redis::cluster::ClusterClient::builder([format!("redis://{}", proxy.address)]);
    let mut client = client.connection_timeout(PATIENCE).build().unwrap().get_connection().unwrap();
    for n in 0..200 {
        redis::cmd("SET").arg(n).arg("v").exec(&mut client).unwrap();
        redis::cmd("DEL").arg(n).exec(&mut client).unwrap();
    }
    let config = format!("upstream = '{}'\n{config}", cluster.nodes[1].address());
    Finished::run(command(&proxy.path("undo")).arg("--apply"), &config)
        .says(0, &["Restored 200 keys"]);
    let sizes = cluster.nodes.iter().map(|node| node.connect().integer("DBSIZE"));
    assert_eq!(sizes.sum::<i64>(), 200);
}

fn name(number: usize) -> String {
    format!(r#""key:\x00\xff\r\n:{number}""#)
}

fn create(number: usize) -> String {
    let key = name(number);
    match number % 7 {
        0 => format!("SET {key} value-{number}"),
        1 => format!("HSET {key} a {number} b 2"),
        2 => format!("RPUSH {key} a {number} a"),
        3 => format!("SADD {key} a {number}"),
        4 => format!("ZADD {key} 1.5 a {number} b"),
        5 => format!("XADD {key} 1-{number} field value"),
        _ => format!("PFADD {key} a {number}"),
    }
}

fn delete(number: usize) -> String {
    let key = name(number);
    match number % 3 {
        0 if number.is_multiple_of(7) => format!("GETDEL {key}"),
        0 => format!("DEL {key}"),
        1 => format!("UNLINK {key}"),
        _ => format!("PEXPIRE {key} 0"),
    }
}
