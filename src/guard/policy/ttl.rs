//! TTL policies, and the search for the one that covers a key.

use std::{fmt, time::Duration};

use crate::guard::fingerprint_of;

/// A `[[ttl]]` entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TtlPolicy {
    pub prefix: Box<[u8]>,
    /// `None` exempts the prefix from a shorter one's policy.
    pub ttl: Option<Duration>,
    /// The most that is added at random.
    pub jitter: Duration,
    /// How long a written key waits for the app's own expiry before it gets the policy's.
    pub grace: Duration,
    /// `None` is every database.
    pub db: Option<u32>,
}

impl TtlPolicy {
    /// The TTL with its jitter, in milliseconds. A hash spreads keys as well as chance would.
    pub fn millis_for(&self, key: &[u8]) -> u64 {
        let millis = self.ttl.unwrap_or_default().as_millis() as u64;
        millis + fingerprint_of(key) % (self.jitter.as_millis() as u64).saturating_add(1)
    }

    /// The detail of the finding that says that this policy's TTL was attached.
    pub fn attached(&self) -> impl fmt::Display {
        let ttl = humantime::format_duration(self.ttl.unwrap_or_default());
        fmt::from_fn(move |f| {
            write!(f, "the write leaves the key without expiry, so it gets the policy's {ttl}")
        })
    }
}

/// A radix tree, so that a look-up costs the same however many policies there are.
#[derive(Debug, Default)]
pub struct TtlPolicies {
    policies: Vec<TtlPolicy>,
    root: Node,
}

#[derive(Debug, Default)]
struct Node {
    /// The bytes that lead here from the parent.
    label: Box<[u8]>,
    /// The policies whose prefix ends here, those for one database first.
    policies: Vec<usize>,
    /// The first byte of each child's label.
    initials: Vec<u8>,
    children: Vec<Node>,
}

impl TtlPolicies {
    pub fn new(policies: Vec<TtlPolicy>) -> Self {
        let mut order: Vec<usize> = (0..policies.len()).collect();
        order.sort_by_key(|&index| (&policies[index].prefix, policies[index].db.is_none()));
        Self { root: Node::build(&policies, &order, 0), policies }
    }

    pub fn all(&self) -> &[TtlPolicy] {
        &self.policies
    }

    pub fn is_empty(&self) -> bool {
        self.policies.is_empty()
    }

    /// The policy that gives this key a TTL. In an unknown database only a policy that holds in
    /// every database does.
    pub fn covering(&self, db: Option<u32>, key: &[u8]) -> Option<&TtlPolicy> {
        let mut longest = None;
        self.visit(key, |mut here| {
            let applies =
                |policy: &&TtlPolicy| db.is_none() || policy.db.is_none() || policy.db == db;
            longest = here.find(applies).or(longest);
        });
        longest.filter(|policy| policy.ttl.is_some() && (db.is_some() || policy.db.is_none()))
    }

    /// Whether a policy gives this key a TTL in any database.
    pub fn may_cover(&self, key: &[u8]) -> bool {
        let mut covered = false;
        self.visit(key, |mut here| covered |= here.any(|policy| policy.ttl.is_some()));
        covered
    }

    /// Calls `found` with the policies of each prefix of `key`, from the shortest to the longest.
    fn visit<'a>(&'a self, mut key: &[u8], mut found: impl FnMut(PoliciesAt<'a>)) {
        let mut node = &self.root;
        while let Some(rest) = key.strip_prefix(&*node.label) {
            found(PoliciesAt(&self.policies, node.policies.iter()));
            let next = node.initials.iter().position(|initial| Some(initial) == rest.first());
            let Some(next) = next else { return };
            (node, key) = (&node.children[next], rest);
        }
    }
}

struct PoliciesAt<'a>(&'a [TtlPolicy], std::slice::Iter<'a, usize>);

impl<'a> Iterator for PoliciesAt<'a> {
    type Item = &'a TtlPolicy;

    fn next(&mut self) -> Option<Self::Item> {
        self.1.next().map(|&index| &self.0[index])
    }
}

impl Node {
    /// `sorted` lists policies in the order of their prefixes, which agree on the first `depth` bytes.
    fn build(policies: &[TtlPolicy], sorted: &[usize], depth: usize) -> Self {
        let prefix = |index: usize| &policies[index].prefix[depth..];
        let (Some(&first), Some(&last)) = (sorted.first(), sorted.last()) else {
            return Self::default();
        };
        let shared = prefix(first).iter().zip(prefix(last)).take_while(|(a, b)| a == b).count();
        let (here, below) =
            sorted.split_at(sorted.partition_point(|&index| prefix(index).len() == shared));
        let groups = below.chunk_by(|&a, &b| prefix(a)[shared] == prefix(b)[shared]);
        let children: Vec<_> =
            groups.map(|group| Self::build(policies, group, depth + shared)).collect();
        let initials = children.iter().map(|child| child.label[0]).collect();
        Self { label: prefix(first)[..shared].into(), policies: here.to_vec(), initials, children }
    }
}

/// The job queue whose keys a TTL on this prefix would reach. An expired queue key loses jobs.
pub fn job_queue_under(prefix: &[u8]) -> Option<&'static str> {
    /// The library, and whether the name is a whole key rather than the start of many.
    const QUEUE_KEYS: &[(&str, &str, bool)] = &[
        ("bull:", "BullMQ", false),
        ("rq:", "RQ", false),
        ("celery", "Celery", true),
        ("celery\x06\x16", "Celery", false),
        ("_kombu", "Celery", false),
        ("unacked", "Celery", false),
        ("dramatiq:", "Dramatiq", false),
        ("huey.", "Huey", false),
        ("queue:", "Sidekiq", false),
        ("stat:", "Sidekiq", false),
        ("queues", "Sidekiq", true),
        ("schedule", "Sidekiq", true),
        ("retry", "Sidekiq", true),
        ("dead", "Sidekiq", true),
        ("queues:", "Laravel", false),
    ];
    let reaches =
        |name: &[u8], whole: bool| name.starts_with(prefix) || (!whole && prefix.starts_with(name));
    QUEUE_KEYS
        .iter()
        .find(|&&(name, _, whole)| reaches(name.as_bytes(), whole))
        .map(|queue| queue.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_wins_and_then_the_database() {
        let policy = |prefix: &str, seconds: Option<u64>, db| TtlPolicy {
            prefix: prefix.as_bytes().into(),
            ttl: seconds.map(Duration::from_secs),
            jitter: Duration::ZERO,
            grace: Duration::ZERO,
            db,
        };
        let policies = TtlPolicies::new(vec![
            policy("cache:", Some(1), None),
            policy("cache:pinned:", None, None),
            policy("cache:page:", Some(2), None),
            policy("cache:page:", Some(3), Some(7)),
            policy("cart", Some(4), Some(7)),
        ]);
        for (db, key, millis) in [
            (Some(0), "cache:", Some(1000)),
            (Some(0), "cache:pag", Some(1000)),
            (Some(0), "cache:pinned:x", None),
            (Some(0), "cache:page:x", Some(2000)),
            (Some(7), "cache:page:x", Some(3000)),
            (None, "cache:page:x", None),
            (None, "cache:x", Some(1000)),
            (Some(0), "cart:1", None),
            (Some(7), "ca", None),
        ] {
            assert_eq!(
                policies.covering(db, key.as_bytes()).map(|it| it.millis_for(b"")),
                millis,
                "{key}"
            );
        }
    }

    #[test]
    fn queues_are_recognised_from_above_and_below() {
        assert_eq!(job_queue_under(b"bu"), Some("BullMQ"));
        assert_eq!(job_queue_under(b"bull:mail:"), Some("BullMQ"));
        assert_eq!(job_queue_under(b"retry"), Some("Sidekiq"));
        assert_eq!(job_queue_under(b"retry-budget:"), None);
        assert_eq!(job_queue_under(b"cache:"), None);
    }
}
