//! Restoring to a cluster, through Sentinel and over TLS.

use respguard::undo::Record;

use super::{command, copy_of, dump, folder_with, restore, task::Finished};
use crate::{
    sentinel,
    support::*,
    tls::{Authority, tls_server},
};

#[test]
fn each_key_goes_to_its_node_even_while_its_slot_moves() {
    needs_all_rights();
    let payload = dump(&Server::start(&[]), "v");
    let mut cluster = Cluster::start(3, &[]);
    let replica = cluster.add_replica(0);
    let keys: Vec<_> = (0..1200).map(|n| format!("key:{n}")).chain(["{b}moving".into()]).collect();
    let records: Vec<Record> = keys.iter().map(|key| copy_of(key.as_bytes(), &payload)).collect();
    let (folder, slot) = (folder_with(&records), cluster.slot("b"));
    cluster.begin_migration(slot, 0, 2);

    let seed = &cluster.nodes[replica];
    restore(&folder, seed, &["--apply"]).says(0, &["Restored 1,201 keys"]);
    restore(&folder, seed, &[]).says(0, &["left alone: 1,201 keys"]);
    cluster.end_migration(slot, 0, 2);
    assert_eq!(cluster.nodes[2].call("GET {b}moving"), "$1¶v¶");
    let sizes = cluster.nodes[..3].iter().map(|node| node.connect().integer("DBSIZE"));
    assert_eq!(sizes.sum::<i64>(), 1201);
}

#[test]
fn the_sentinels_name_the_primary() {
    needs_all_rights();
    let (primary, scratch) = (Server::start(&[]), Server::start(&[]));
    let folder = folder_with(&[copy_of(b"key", &dump(&primary, "v"))]);
    let (sentinel, gone) = (sentinel::sentinel(&primary, &[]), sentinel::sentinel(&primary, &[]));
    let config = sentinel::config(&[gone.address(), sentinel.address()]);
    drop(gone);
    let run = |args: &[&str]| Finished::run(command(folder.path()).args(args), &config);

    run(&["--apply", "--upstream", &scratch.address()]).says(0, &["Restored 1 key."]);
    assert_eq!([scratch.call("DBSIZE"), primary.call("DBSIZE")], [":1¶", ":0¶"]);
    run(&["--apply"]).says(0, &["Restored 1 key."]);
    assert_eq!(primary.call("GET key"), "$1¶v¶");
    restore(&folder, &sentinel, &[]).says(1, &["is a Sentinel"]);
}

#[test]
fn tls_is_verified_and_a_client_certificate_is_shown() {
    needs_all_rights();
    let ca = Authority::new("ca");
    let (server, port) = tls_server(&ca, &[]);
    let folder = folder_with(&[copy_of(b"key", &dump(&server, "v"))]);
    let args = ["--upstream", &format!("rediss://localhost:{port}"), "--apply"];
    let run = |config: &str| Finished::run(command(folder.path()).args(args), config);
    run("").says(1, &["UnknownIssuer"]);
    let identity = ca.issue("operator").settings("upstream_");
    let unreadable = "cert = 'absent.crt'\nkey = 'absent.key'";
    run(&format!("[tls]\nupstream_ca = {:?}\n{identity}{unreadable}", ca.path()))
        .says(0, &["Restored 1 key."]);
    assert_eq!(server.call("GET key"), "$1¶v¶");
}
