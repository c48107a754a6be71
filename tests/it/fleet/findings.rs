//! What each proxy shows of the others.

use rustix::process::Signal;

use super::*;

const FLUSHES: &str = r#"respguard_verdicts_total{rule="flush",action="block",enforced="true",service="shop",owner="team-shop"}"#;
const NEWEST: &str =
    r#"respguard_newest_finding_timestamp_seconds{rule="flush",service="shop",owner="team-shop"}"#;

#[test]
fn every_proxy_shows_the_whole_fleet_and_its_metrics_stay_its_own() {
    let fleet = Fleet::start("");
    fleet.flush([1, 2, 4]);
    fleet.wait_for_count("flush", 7);
    assert_eq!(findings(&fleet.proxies[0], "flush").len(), 1);
    assert_eq!(Vec::from_iter(fleet.proxies.iter().map(|it| it.metric(FLUSHES))), [1.0, 2.0, 4.0]);

    connect_as("reports", &fleet.proxies[1]).pipeline(&["HGET report:1 total"; 100]);
    connect_as("reports", &fleet.proxies[2]).pipeline(&["HGET report:1 total"; 100]);
    fleet.everywhere("the rankings are summed", |proxy| {
        let traffic = api(proxy, "/api/traffic");
        traffic["clients"][0]["service"] == "reports"
            && traffic["commands"][0]["command"] == "HGET"
            && traffic["commands"][0]["total"].as_u64() > Some(150)
    });

    connect_as("shop", &fleet.proxies[1]).call("SHUTDOWN");
    eventually("a client of another proxy is found", || {
        !api(&fleet.proxies[0], "/api/findings?client=shop&rule=server-admin")[0].is_null()
    });

    fleet.proxies[2].reload(&format!("mode = 'observe'\n{}", fleet.config));
    let hash = api(&fleet.proxies[2], "/api/policy")["hash"].take();
    fleet.everywhere("the other policy is listed", |proxy| {
        let replica = status(proxy)["replicas"][2].take();
        replica["policy_hash"] == hash && replica["version"] == env!("CARGO_PKG_VERSION")
    });
    let page = fleet.proxies[0].get("/");
    assert!(page.contains("Other policy") && page.contains("team-shop"));
    assert!(page.contains(hash.as_str().unwrap()) && page.contains(&fleet.proxies[2].address));
}

#[test]
fn findings_outlive_every_proxy_and_are_not_new_afterwards() {
    let mut fleet = Fleet::start("");
    fleet.flush([1, 2, 0]);
    fleet.wait_for_count("flush", 3);
    let first_seen = fleet.proxies[0].metric(NEWEST);

    // A proxy that is asked to stop writes even what it has only just counted.
    fleet.flush([0, 0, 4]);
    assert!(fleet.proxies[2].stop(Signal::TERM).success());
    fleet.proxies.clear();
    fleet.proxies = (0..3).map(|_| fleet.new_proxy()).collect();
    fleet.wait_for_count("flush", 7);
    fleet.flush([1, 0, 0]);
    fleet.wait_for_count("flush", 8);
    assert_eq!(fleet.proxies[0].metric(NEWEST), first_seen);
}

#[test]
fn old_records_are_merged_and_findings_unseen_for_a_week_go() {
    let fleet = Fleet::start("");
    fleet.flush([1, 0, 0]);
    fleet.wait_for_count("flush", 1);
    let (mut recurring, mut store) =
        (findings(&fleet.proxies[0], "flush").remove(0), fleet.store.connect());
    recurring["first"] = "2020-01-01T00:00:00Z".into();
    recurring["last"] = recurring["first"].clone();
    let mut unseen = recurring.clone();
    unseen["command"] = "FLUSHDB".into();
    for id in 0..40 {
        let record = serde_json::json!({
            "id": id.to_string(), "revision": 1, "replica": "ended", "includes": [],
            "time": { "secs": 1_577_836_800, "nanos": 0 }, "findings": [recurring, unseen],
        });
        let json = record.to_string().replace('\'', "\\'");
        assert_eq!(
            store.integer(&format!("HSET respguard:v1:default:findings {id}:1 '{json}'")),
            1
        );
    }
    eventually("they are merged", || store.integer("HLEN respguard:v1:default:findings") == 2);
    fleet.wait_for_count("flush", 41);
    assert!(!fleet.stored().contains("FLUSHDB"));
}

#[test]
fn server_full_names_the_largest_writer_though_it_uses_another_proxy() {
    let fleet = Fleet::start("");
    let write = |prefix: &str, count| {
        Vec::from_iter((0..count).map(|n| format!("SET {prefix}:{n} {}", "x".repeat(20_000))))
    };
    connect_as("reports", &fleet.proxies[1]).pipeline(&write("report", 100));
    let mut shop = connect_as("shop", &fleet.proxies[0]);
    shop.pipeline(&write("cart", 5));
    assert_eq!(fleet.server.call("CONFIG SET maxmemory 1mb"), "+OK¶");
    eventually("the culprit is named", || {
        assert!(shop.call("SET cart:1 x").starts_with("-OOM"));
        findings(&fleet.proxies[0], "server-full").iter().any(|finding| {
            let cause = "through 3 proxies, service reports wrote the most, to report:{id}";
            finding["detail"].as_str().unwrap().contains(cause)
        })
    });
}
