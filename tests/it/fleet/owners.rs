//! Metrics by service and owner, which alerts are routed by.

use super::*;

#[test]
fn commands_errors_and_bytes_are_counted_for_each_service() {
    let (_server, proxy) = start_with_http(SERVICES);
    let series = |labels: &str| {
        ["commands", "error_replies", "received_bytes", "sent_bytes"]
            .map(|name| proxy.metric(&format!("respguard_service_{name}_total{{{labels}}}")))
    };
    let mut clients = [connect_as("shop", &proxy), connect_as("shop", &proxy)];
    // Whether the command that names a client counts for its service is left open.
    let shop = || series(r#"service="shop",owner="team-shop""#);
    clients.iter_mut().for_each(|client| _ = client.call("NONSENSE"));
    eventually("the errors are counted", || shop()[1] == 2.0);
    let before = shop();

    let lines = ["SET k v", "GET k", "INCR k", "LPUSH k v"].repeat(50);
    let mut received = 0;
    for client in &mut clients {
        received += client.pipeline(&lines).concat().replace('¶', "\r\n").len();
    }
    proxy.connect().pipeline(&lines);
    let added = |at: usize| (shop()[at] - before[at]) as usize;
    eventually("all is counted", || added(1) >= 200 && added(3) >= received);
    assert_eq!([0, 1, 2].map(added), [400, 200, 2 * encode(&lines).len()]);
    // Replies to what the proxy asks on a client's connection count too.
    assert!(added(3) < received + 2000, "{} for {received}", added(3));
    assert_eq!(series(r#"service="reports""#), [0.0; 4]);
}

#[test]
fn a_sidecars_would_block_has_its_owner_and_a_series_from_the_start() {
    let args = ["--http", "127.0.0.1:0", "--service", "shop", "--observe"];
    let (_server, proxy) = start_with(SERVICES, &args);
    let would_block = |owner: &str| {
        let labels = r#"rule="flush",action="block",enforced="false",service="shop""#;
        proxy.metric(&format!(r#"respguard_verdicts_total{{{labels},owner="{owner}"}}"#))
    };
    assert_eq!(would_block("team-shop"), 0.0);
    proxy.call("FLUSHALL");
    assert_eq!(would_block("team-shop"), 1.0);
    proxy.reload(&SERVICES.replace("team-shop", "#payments"));
    assert!(would_block("#payments") == 1.0 && would_block("team-shop").is_nan());
}
