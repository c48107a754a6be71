//! Three proxies in front of one server, with a store for the fleet.

mod budgets;
mod findings;
mod owners;
mod store;

use serde_json::Value;

use crate::support::*;

const SERVICES: &str = "
[[service]]
name = 'shop'
client = 'shop'
owner = 'team-shop'

[[service]]
name = 'reports'
client = 'reports'
";

struct Fleet {
    proxies: Vec<Proxy>,
    server: Server,
    store: Server,
    config: String,
}

impl Fleet {
    /// Returns once each of three proxies knows of the other two.
    fn start(policy: &str) -> Self {
        let (server, store) = (Server::start(&[]), Server::start(&[]));
        let config = format!("{policy}\n{SERVICES}\n[fleet]\nstore = '{}'", store.address());
        let mut fleet = Self { proxies: Vec::new(), server, store, config };
        fleet.proxies = (0..3).map(|_| fleet.new_proxy()).collect();
        fleet.wait_until_joined();
        fleet
    }

    fn new_proxy(&self) -> Proxy {
        Proxy::start(&self.server, &self.config, &["--http", "127.0.0.1:0"])
    }

    #[track_caller]
    fn wait_until_joined(&self) {
        self.everywhere("the proxies know of each other", |proxy| {
            let status = status(proxy);
            let listed = status["replicas"].as_array().unwrap().iter().map(|it| &it["listen"]);
            let is_running = |listen: &Value| self.proxies.iter().any(|it| *listen == it.address);
            status["error"].is_null()
                && listed.len() == self.proxies.len()
                && listed.clone().all(is_running)
        });
    }

    #[track_caller]
    fn wait_for_error(&self, error: &str) {
        self.everywhere("the store is known to fail", |proxy| {
            status(proxy)["error"].as_str().is_some_and(|text| text.contains(error))
        });
    }

    #[track_caller]
    fn wait_for_count(&self, rule: &str, expected: u64) {
        self.everywhere("the counts are summed", |proxy| {
            let count = count(proxy, rule);
            assert!(count <= expected, "{count} is more than {expected}");
            count == expected
        });
    }

    #[track_caller]
    fn everywhere(&self, what: &str, holds: impl Fn(&Proxy) -> bool) {
        for proxy in &self.proxies {
            eventually(what, || holds(proxy));
        }
    }

    /// Has the service `shop` try FLUSHALL this often through each proxy.
    fn flush(&self, times: [usize; 3]) {
        for (proxy, times) in self.proxies.iter().zip(times) {
            let replies = connect_as("shop", proxy).pipeline(&vec!["FLUSHALL"; times]);
            assert!(replies.iter().all(|reply| reply.starts_with("-NOPERM")), "{replies:?}");
        }
    }

    /// Every key, field and value in the store.
    fn stored(&self) -> String {
        const READ_ALL: &str = "local all = {} for _, key in ipairs(redis.call('KEYS', '*')) do \
            local is_hash = redis.call('TYPE', key).ok == 'hash' \
            table.insert(all, {key, redis.call(is_hash and 'HGETALL' or 'GET', key)}) end return all";
        self.store.call(&format!("EVAL \"{READ_ALL}\" 0"))
    }
}

fn connect_as(service: &str, proxy: &Proxy) -> Wire {
    let mut client = proxy.connect();
    assert_eq!(client.call(&format!("CLIENT SETNAME {service}")), "+OK¶");
    client
}

fn api(proxy: &Proxy, path: &str) -> Value {
    serde_json::from_str(proxy.get(path).split_once("\r\n\r\n").unwrap().1).unwrap()
}

fn status(proxy: &Proxy) -> Value {
    api(proxy, "/api/status")["fleet"].take()
}

fn findings(proxy: &Proxy, rule: &str) -> Vec<Value> {
    serde_json::from_value(api(proxy, &format!("/api/findings?rule={rule}"))).unwrap()
}

fn count(proxy: &Proxy, rule: &str) -> u64 {
    findings(proxy, rule).iter().map(|finding| finding["count"].as_u64().unwrap()).sum()
}
