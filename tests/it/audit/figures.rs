//! The report and the dashboard give the same figures.

use super::*;
use crate::support::start_with_http;

#[test]
fn both_count_only_the_bytes_that_store_or_return_data() {
    let (_server, mut proxy) = start_with_http(AUDIT);
    let (value, long) = ("x".repeat(2000), "k".repeat(900));
    let stores = [format!("SET page:1 {value}"), format!("RPUSH list:1 {value}")];
    let others = [
        format!("DEL {long}"),
        format!("EXPIRE {long} 60"),
        format!("LREM list:1 0 {long}"),
        format!("LPUSH page:1 {long}"),
        format!("ECHO {long}"),
        format!("GET {long}"),
        "GET page:1".into(),
        "LPOP list:1".into(),
    ];
    let mut client = proxy.connect();
    stores.iter().chain(&others).for_each(|line| _ = client.call(line));
    let response = proxy.get("/api/traffic");
    let live: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    drop(client);
    proxy.stop(Signal::TERM);

    let recorded = &report(&proxy)["traffic"];
    let (written, read) = (encode(&stores).len(), 2 * format!("$2000\r\n{value}\r\n").len());
    for (list, bytes) in [("bytes_written", written), ("bytes_read", read)] {
        assert_eq!(recorded[format!("clients_by_{list}")][0]["count"], bytes, "{list}");
        // The dashboard's figure fades by about 1% in the longest time that a test may wait.
        let shown = live[list]["clients"][0]["total"].as_u64().unwrap() as usize;
        assert!((bytes * 98 / 100..=bytes).contains(&shown), "{list}: {shown} of {bytes}");
    }
}
