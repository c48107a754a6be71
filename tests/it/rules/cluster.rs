//! The `mass-delete` rule on a real cluster.

use super::gate::Gate;
use crate::support::*;

/// A hash tag for each primary of three.
const TAGS: [&str; 3] = ["{b}", "{c}", "{a}"];

/// A proxy with this action and a limit of 100 keys, before three primaries with `keys` keys each.
fn start(action: &str, keys: usize) -> (Cluster, Gate) {
    let cluster = Cluster::start(3, &[]);
    for (node, tag) in cluster.nodes.iter().zip(TAGS) {
        node.connect()
            .pipeline(&Vec::from_iter((0..keys).map(|n| format!("SET page:{tag}:{n} v"))));
    }
    let config = format!(
        "[cluster]\nports = '{}'\n[rules.mass-delete]\naction = '{action}'\nmax_keys = '100/h'",
        free_ports(50)
    );
    let gate = Gate::before(&cluster.nodes[0], &config);
    (cluster, gate)
}

/// Deletes keys as a client without a map of the slots does, and returns how many it deleted.
fn delete(gate: &Gate, tag: &str, keys: usize) -> usize {
    let lines = Vec::from_iter((0..keys).map(|n| format!("DEL page:{tag}:{n}")));
    let mut first = gate.connect();
    let mut replies = Vec::from_iter(lines.iter().map(|line| first.call(line)));
    if let Some(moved) = replies[0].strip_prefix("-MOVED ") {
        let address = moved.trim_end_matches('¶').split_once(' ').unwrap().1;
        replies = Wire::connect(address).pipeline(&lines);
    }
    replies.iter().filter(|reply| *reply == ":1¶").count()
}

fn sizes(cluster: &Cluster) -> Vec<i64> {
    cluster.nodes.iter().map(|node| node.connect().integer("DBSIZE")).collect()
}

#[test]
fn the_limit_holds_for_all_nodes_together_and_redirections_use_none_of_it() {
    let (cluster, gate) = start("block", 40);
    assert_eq!(TAGS.map(|tag| delete(&gate, tag, 40)), [40, 40, 20]);
    assert_eq!(sizes(&cluster), [0, 0, 20]);
}

#[test]
fn a_warning_measures_the_node_that_lost_the_keys() {
    let (cluster, gate) = start("warn", 150);
    assert_eq!(delete(&gate, TAGS[2], 150), 150);
    let [detail] = &gate.details("mass-delete")[..] else { panic!("one finding was expected") };
    assert!(
        detail.ends_with(
            "deleted 150 keys through this proxy, and the database shrank by 100%, to 0 keys"
        ),
        "{detail}"
    );
    assert_eq!(sizes(&cluster), [150, 150, 0]);
}

#[test]
fn a_deletion_that_is_spread_over_the_nodes_is_reported_once_it_is_over_the_limit() {
    for (keys, findings) in [(60, 1), (30, 0)] {
        let (_cluster, gate) = start("warn", keys);
        assert_eq!(TAGS.map(|tag| delete(&gate, tag, keys)), [keys; 3]);
        let details = gate.details("mass-delete");
        assert_eq!(details.len().min(1), findings, "{keys}");
        let has_total = details.iter().any(|it| it.contains("deleted 180 keys on 3 nodes"));
        assert!(details.is_empty() || has_total, "{details:?}");
    }
}

#[test]
fn a_script_that_is_redirected_has_deleted_nothing() {
    let (cluster, gate) = start("warn", 150);
    let keys = String::from_iter((0..150).map(|n| format!(" page:{}:{n}", TAGS[2])));
    let reply =
        gate.connect().call(&format!("EVAL redis.call(ARGV[1],unpack(KEYS)) 150{keys} DEL"));
    assert!(reply.starts_with("-MOVED"), "{reply}");
    assert_eq!((gate.details("mass-delete"), sizes(&cluster)), (Vec::new(), vec![150; 3]));
}

#[test]
fn a_script_that_deletes_its_keys_is_reported() {
    let (cluster, gate) = start("warn", 150);
    let keys = String::from_iter((0..150).map(|n| format!(" page:{}:{n}", TAGS[0])));
    gate.connect().call(&format!("EVAL redis.call(ARGV[1],unpack(KEYS)) 150{keys} DEL"));
    assert_eq!((gate.details("mass-delete").len(), sizes(&cluster)), (1, vec![0, 150, 150]));
}
