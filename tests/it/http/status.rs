//! Several endpoints, the policy's hash, a rejected configuration and the audit log's reach.

use std::fs;

use rustix::process::Signal;

use super::{CACHE, api, status};
use crate::support::*;

#[test]
fn each_endpoint_has_its_own_state_findings_and_shapes() {
    let (cache, mut queue) = (Server::start(&[]), Server::start(&[]));
    let endpoint = |name, server: &Server| {
        let upstream = server.address();
        format!(
            "[[endpoint]]\nname = '{name}'\nlisten = '127.0.0.1:{}'\nupstream = '{upstream}'\n",
            free_port()
        )
    };
    let config = endpoint("cache", &cache) + &endpoint("queue", &queue);
    let config = format!("{config}{CACHE}\nendpoint = 'queue'");
    let proxy = Proxy::launch(&config, &["--http", "127.0.0.1:0"]);
    let listed = api(&proxy, "/api/status")["endpoints"].take();
    for endpoint in listed.as_array().unwrap() {
        Wire::connect(endpoint["listen"].as_str().unwrap()).call("SETNX lock:1 1");
    }

    assert_eq!(api(&proxy, "/api/findings?endpoint=queue")[0]["count"], 1);
    assert_eq!(api(&proxy, "/api/traffic")["shapes"].as_array().unwrap().len(), 2);
    assert_eq!(api(&proxy, "/api/policy")["ttls"][0]["endpoint"], "queue");
    let series = r#"{rule="nx-without-expiry",action="warn",enforced="true",endpoint="queue"}"#;
    assert_eq!(proxy.metric(&format!("respguard_verdicts_total{series}")), 1.0);

    queue.stop(Signal::KILL);
    let paths = ["/readyz", "/readyz/cache", "/readyz/queue", "/readyz/other"];
    let readiness = || paths.map(|path| status(&proxy.get(path)));
    eventually("only the queue is down", || readiness() == [200, 200, 503, 404]);
    assert_eq!(proxy.metric(r#"respguard_upstream_up{endpoint="cache"}"#), 1.0);
    assert_eq!(proxy.metric(r#"respguard_upstream_up{endpoint="queue"}"#), 0.0);
    assert!(proxy.get("/").contains("<title>Redis is down on queue · "));
}

#[test]
fn two_proxies_show_one_hash_until_their_policies_differ() {
    let (server, first) = start_with_http(CACHE);
    let second = Proxy::start(&server, &format!("# Same.\n{CACHE}"), &["--http", "127.0.0.1:0"]);
    let hash = |proxy: &Proxy| {
        let hash = api(proxy, "/api/policy")["hash"].as_str().unwrap().to_owned();
        assert_eq!(proxy.metric(&format!("respguard_policy_info{{hash=\"{hash}\"}}")), 1.0);
        assert_eq!(proxy.get("/metrics").matches("respguard_policy_info{").count(), 1);
        assert!(proxy.get("/").contains(&hash));
        hash
    };
    assert_eq!(hash(&first), hash(&second));
    second.reload("mode = 'enforce'");
    assert_ne!(hash(&first), hash(&second));
}

#[test]
fn a_rejected_edit_shows_until_it_is_fixed_and_never_its_secret() {
    let (_server, proxy) = start_with_http("");
    fs::write(proxy.path("respguard.toml"), "pasword = 'hunter2'").unwrap();
    proxy.signal(Signal::HUP);
    eventually("it is rejected", || proxy.metric("respguard_config_rejected") == 1.0);
    for page in ["/", "/api/status"].map(|path| proxy.get(path)) {
        assert!(page.contains("pasword") && !page.contains("hunter2"), "{page}");
    }
    proxy.reload("mode = 'enforce'");
    assert_eq!(proxy.metric("respguard_config_rejected"), 0.0);
    assert!(!proxy.get("/").contains("rejected"));
}

#[test]
fn the_page_says_how_far_back_the_audit_log_reaches() {
    let (_server, proxy) = start_with_http("[audit]\npath = 'audit.jsonl'");
    proxy.call("SET k v");
    eventually("a record is written", || api(&proxy, "/api/status")["audit_since"].is_string());
    assert!(proxy.get("/").contains("Reaches back"));
}

#[test]
fn settings_that_wait_for_a_restart_are_named_until_they_are_changed_back() {
    let (_server, proxy) = start_with_http("");
    proxy.reload("[limits]\nclients = 7");
    let page = proxy.get("/");
    assert!(page.contains("<title>Restart needed · ") && page.contains("restart: [limits]."));
    proxy.reload("mode = 'enforce'");
    assert!(!proxy.get("/").contains("Restart needed"));
}

#[test]
fn the_header_names_each_service_that_can_be_observed() {
    needs_all_rights();
    let (_server, proxy) = start_with_http("");
    let legacy = "[[service]]\nname = 'old'\nuser = 'default'\nmode = 'observe'";
    for (web, observed) in [
        ("client = 'web*'\nuser = 'default'", "web, old"),
        ("client = 'web*'", "web (in part), old"),
        ("client = 'web*'\nuser = 'shop'", "old"),
        ("client = 'web*'\nmode = 'enforce'", "old"),
    ] {
        proxy.reload(&format!("[[service]]\nname = 'web'\n{web}\n{legacy}"));
        let badge = format!(r#"class="badge warn">Enforcing, but observing {observed}<"#);
        assert!(proxy.get("/").contains(&badge), "{web}");
        if !web.contains("shop") {
            let flushed = proxy.connect().pipeline(&["CLIENT SETNAME web-1", "FLUSHALL"]).remove(1);
            assert_eq!(flushed == "+OK¶", observed.contains("web"), "{web}");
        }
    }
}
