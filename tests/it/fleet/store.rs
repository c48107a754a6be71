//! What the store holds, how it is reached, and what happens when it fails.

use rustix::process::Signal;

use super::*;
use crate::tls::{Authority, tls_server};

#[test]
fn counts_are_neither_lost_nor_doubled_by_a_store_that_is_frozen_full_or_gone() {
    let mut fleet = Fleet::start("");
    fleet.flush([1, 1, 1]);
    fleet.wait_for_count("flush", 3);

    fleet.store.signal(Signal::STOP);
    fleet.flush([1, 2, 3]);
    fleet.wait_for_error("no answer");
    let proxy = &fleet.proxies[0];
    assert_eq!((proxy.call("INCR n").as_str(), count(proxy, "flush")), (":1¶", 4));
    assert!(proxy.get("/").contains("store for the fleet fails"));
    assert!(proxy.get("/readyz").contains("200 OK"));
    assert_eq!(proxy.metric("respguard_fleet_store_up"), 0.0);
    fleet.store.signal(Signal::CONT);
    fleet.wait_for_count("flush", 9);
    fleet.wait_until_joined();
    assert_eq!(proxy.metric("respguard_fleet_store_up"), 1.0);

    assert_eq!(fleet.store.call("CONFIG SET maxmemory 1"), "+OK¶");
    fleet.flush([1, 2, 3]);
    fleet.wait_for_error("OOM");
    assert_eq!(fleet.store.call("CONFIG SET maxmemory 0"), "+OK¶");
    fleet.wait_for_count("flush", 15);

    // The others also write again what a proxy that has ended had found.
    fleet.store.stop(Signal::KILL);
    fleet.flush([1, 2, 0]);
    assert!(fleet.proxies[2].stop(Signal::TERM).success());
    fleet.proxies[2] = fleet.new_proxy();
    fleet.flush([0, 0, 3]);
    fleet.wait_for_error("refused");
    fleet.store = Server::start_on(fleet.store.port, &[]);
    fleet.wait_for_count("flush", 21);
}

#[test]
fn the_store_holds_no_secret_and_all_of_its_keys_expire() {
    let fleet = Fleet::start("[http]\nlisten = '127.0.0.1:0'\nkeys = 'full'");
    let mut client = connect_as("shop", &fleet.proxies[0]);
    client.call("AUTH hunter2");
    client.call("DEBUG OBJECT token:8f14e45fceea167a5a36dedd4bea2543");
    client.pipeline(&["SETNX token:8f14e45fceea167a5a36dedd4bea2543 swordfish"; 200]);
    eventually("a hot key and a finding are stored", || {
        let stored = fleet.stored();
        stored.contains("server-admin") && stored.contains(r#""hot_keys":[{"#)
    });
    assert!(fleet.proxies[0].get("/api/traffic").contains("8f14e45f"), "only this proxy shows it");
    let stored = fleet.stored();
    for secret in ["hunter2", "swordfish", "8f14e45f"] {
        assert!(!stored.contains(secret), "{secret} is in {stored}");
    }
    let (keys, mut store) = (fleet.store.call("KEYS *"), fleet.store.connect());
    let keys = Vec::from_iter(keys.split('¶').skip(2).step_by(2));
    assert_eq!(keys.len(), 5, "{keys:?}");
    for key in keys {
        assert!(key.starts_with("respguard:v1:default:"), "{key}");
        assert!((1..=7 * 86_400).contains(&store.integer(&format!("TTL {key}"))), "{key}");
    }
}

#[test]
fn the_manuals_user_is_enough_and_fleets_that_share_a_store_stay_apart() {
    let (server, store) = (Server::start(&[]), Server::start(&["requirepass admin"]));
    let manual = include_str!("../../../docs/fleet.md");
    let user = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    assert_eq!(store.connect().pipeline(&["AUTH admin", user]), ["+OK¶"; 2]);
    let start = |name: &str, password: &str| {
        let (mut command, store) = (respguard(), store.address());
        command.env("RESPGUARD_FLEET_PASSWORD", password);
        let config = format!("[fleet]\nstore = 'redis://{store}'\nuser = 'fleet'\nname = '{name}'");
        let args = ["--upstream", &server.address(), "--http", "127.0.0.1:0"];
        Proxy::launch_with(command, &config, &args)
    };
    let [first, second, other] = ["a", "a", "b"].map(|name| start(name, "PASSWORD"));
    let locked_out = start("a", "hunter2");
    for proxy in [&first, &other, &other, &locked_out, &first, &first] {
        proxy.call("FLUSHALL");
    }
    eventually("the fleet's count is right", || count(&second, "flush") == 3);
    eventually("old revisions go", || {
        store.connect().pipeline(&["AUTH admin", "HLEN respguard:v1:a:findings"])[1] == ":1¶"
    });
    assert_eq!((count(&other, "flush"), status(&first)["error"].take()), (2, Value::Null));
    assert!(locked_out.logged("without the fleet's store").contains("WRONGPASS"));
    assert!(!locked_out.log().contains("hunter2") && !locked_out.get("/").contains("hunter2"));
}

#[test]
fn a_store_with_tls_is_verified() {
    let (server, ca, stranger) =
        (Server::start(&[]), Authority::new("ca"), Authority::new("other"));
    let (_store, port) = tls_server(&ca, &["tls-auth-clients no"]);
    let trusting = |ca: &Authority| {
        let config = format!("[fleet]\nstore = 'rediss://localhost:{port}'\nca = {:?}", ca.path());
        Proxy::start(&server, &config, &[])
    };
    assert!(trusting(&ca).logged("the fleet").contains("joined the fleet default"));
    assert!(trusting(&stranger).logged("the fleet").contains("Set `ca` under [fleet]"));
}

#[test]
fn mistakes_in_the_settings_are_explained() {
    for (config, help) in [
        ("[fleet]\nstore = 'redis://:hunter2@store'", "set RESPGUARD_FLEET_PASSWORD"),
        ("[fleet]\nstore = 'redis://store/3'", "set `name` under [fleet]"),
        ("[fleet]\nname = 'production'", "store"),
        (&format!("{SERVICES}{}", SERVICES.replace("team-shop", "other")), "another owner"),
    ] {
        let error = respguard::config::Source::default().parse(config).unwrap_err().to_string();
        assert!(error.contains(help) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_test_run_does_not_join_the_fleet_of_its_configuration() {
    let (server, store, folder) =
        (Server::start(&[]), Server::start(&[]), tempfile::tempdir().unwrap());
    let file = folder.path().join("respguard.toml");
    std::fs::write(&file, format!("[fleet]\nstore = '{}'", store.address())).unwrap();
    let mut run = respguard();
    run.args(["run", "--upstream", &server.address(), "--config"]).arg(file).args(["--", "true"]);
    let output = String::from_utf8(run.output().unwrap().stderr).unwrap();
    assert!(output.contains("no client connected"), "{output}");
    assert_eq!(store.call("DBSIZE"), ":0¶");
}
