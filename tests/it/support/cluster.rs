use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::{Server, eventually, payload, process::is_free};

/// A real cluster. The first nodes are its primaries, and share the slots equally.
pub struct Cluster {
    pub nodes: Vec<Server>,
    config: Vec<String>,
}

impl Cluster {
    /// `config` holds lines of redis.conf.
    pub fn start(primaries: usize, config: &[&str]) -> Self {
        let common = ["cluster-enabled yes", "repl-diskless-sync-delay 0"];
        let config = common.iter().chain(config).map(|&line| line.to_owned()).collect();
        let mut cluster = Self { nodes: Vec::new(), config };
        for index in 0..primaries {
            let node = cluster.lone_node();
            let slots = index * 16384 / primaries..(index + 1) * 16384 / primaries;
            let add = redis::cmd("CLUSTER")
                .arg("ADDSLOTS")
                .arg(Vec::from_iter(slots))
                .get_packed_command();
            assert_eq!(node.connect().write(&add).reply(), "+OK¶");
            node.call(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            cluster.join(node);
        }
        cluster.settle();
        cluster
    }

    /// Adds a primary without slots, and returns its index.
    pub fn add_node(&mut self) -> usize {
        self.join(self.lone_node());
        self.settle();
        self.nodes.len() - 1
    }

    pub fn add_replica(&mut self, primary: usize) -> usize {
        let index = self.add_node();
        let (replica, id) = (&self.nodes[index], self.id(index));
        assert_eq!(replica.call(&format!("CLUSTER REPLICATE {}", self.id(primary))), "+OK¶");
        eventually("the replica is in step", || replica.info("master_link_status") == "up");
        let question = format!("CLUSTER REPLICAS {}", self.id(primary));
        eventually("all know the replica", || {
            self.nodes.iter().all(|node| node.call(&question).contains(&id))
        });
        index
    }

    pub fn id(&self, node: usize) -> String {
        payload(&self.nodes[node].call("CLUSTER MYID")).to_owned()
    }

    pub fn slot(&self, key: &str) -> i64 {
        self.nodes[0].connect().integer(&format!("CLUSTER KEYSLOT {key}"))
    }

    pub fn begin_migration(&self, slot: i64, from: usize, to: usize) {
        for (node, state, other) in [(to, "IMPORTING", from), (from, "MIGRATING", to)] {
            let command = format!("CLUSTER SETSLOT {slot} {state} {}", self.id(other));
            assert_eq!(self.nodes[node].call(&command), "+OK¶");
        }
    }

    pub fn migrate_key(&self, key: &str, from: usize, to: usize) {
        let command = format!("MIGRATE 127.0.0.1 {} {key} 0 30000", self.nodes[to].port);
        assert_eq!(self.nodes[from].call(&command), "+OK¶");
    }

    pub fn end_migration(&self, slot: i64, from: usize, to: usize) {
        let command = format!("CLUSTER SETSLOT {slot} NODE {}", self.id(to));
        for node in [to, from] {
            assert_eq!(self.nodes[node].call(&command), "+OK¶");
        }
    }

    fn lone_node(&self) -> Server {
        Server::start(&self.config.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn join(&mut self, node: Server) {
        for other in &self.nodes {
            node.call(&format!("CLUSTER MEET 127.0.0.1 {}", other.port));
        }
        self.nodes.push(node);
    }

    fn settle(&self) {
        let ids: Vec<_> = (0..self.nodes.len()).map(|node| self.id(node)).collect();
        for node in &self.nodes {
            eventually("the cluster has formed", || {
                let listed = node.call("CLUSTER NODES");
                ids.iter().all(|id| listed.contains(id))
                    && !listed.contains("handshake")
                    && node.call("CLUSTER INFO").contains("cluster_state:ok")
            });
        }
    }
}

/// A value for `ports`: free ports in a row, below those of [`free_port`](super::free_port).
pub fn free_ports(count: u16) -> String {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    const BLOCK: u16 = 50;
    let next = || {
        8000 + ((std::process::id() % 80) as u16 * 13 + TAKEN.fetch_add(1, Relaxed)) % 80 * BLOCK
    };
    let are_free = |&first: &u16| (first..first + BLOCK).all(is_free);
    let first = std::iter::repeat_with(next).find(are_free).unwrap();
    format!("{first}-{}", first + count.min(BLOCK) - 1)
}
