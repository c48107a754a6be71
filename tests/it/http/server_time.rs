//! Who uses the server's time, and the rule that names them.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::api;
use crate::support::*;

const SERVICES: &str = "\
    [[service]]\nname = 'search'\nuser = 'search'\n[[service]]\nname = 'shop'\nuser = 'shop'\n\
    [rules.noisy-service]\nduration = '1s'\nmin_load = '10%'\n";
const SLOW_SCRIPT: &str = "EVAL \"local sum = 0 for i = 1, 9e5 do sum = sum + i end\" 1 index:7";
const QUICK_SCRIPT: &str = "EVAL \"return 1\" 1 quick:7";

#[test]
fn the_culprit_comes_first_and_the_offered_limit_slows_it() {
    needs_all_rights();
    for (rights, is_rough) in [("+@all", false), ("+@all -info", true)] {
        let users = ["search", "shop"].map(|user| format!("user {user} on >pw ~* {rights}"));
        let server = Server::start(&[&users[0], &users[1]]);
        let proxy = Proxy::start(&server, SERVICES, &["--http", "127.0.0.1:0"]);
        let seconds = |service| {
            proxy.metric(&format!("respguard_server_seconds_total{{service=\"{service}\"}}"))
        };
        assert_eq!(seconds("search"), 0.0);
        // The proxy learns what the quick script takes while nothing is in its way.
        let mut early = proxy.connect();
        early.call("AUTH search pw");
        (0..50).for_each(|_| _ = early.call(QUICK_SCRIPT));
        let done = AtomicBool::new(false);
        let keep_sending = |user: &str, lines: &[&str]| {
            let mut client = proxy.connect();
            client.call(&format!("AUTH {user} pw"));
            while !done.load(Relaxed) {
                client.pipeline(lines);
                thread::sleep(Duration::from_millis(2));
            }
        };
        thread::scope(|scope| {
            let _done = SetOnDrop(&done);
            scope.spawn(|| keep_sending("shop", &["GET page:1"; 10]));
            scope.spawn(|| keep_sending("search", &[SLOW_SCRIPT]));
            scope.spawn(|| keep_sending("search", &[QUICK_SCRIPT]));
            let finding: serde_json::Value =
                serde_json::from_str(&proxy.finding("noisy-service")).unwrap();
            assert_eq!(finding["service"], "search");

            let traffic = api(&proxy, "/api/traffic");
            let time = &traffic["server_time"];
            assert_eq!(traffic["clients"][0]["service"], "shop");
            assert_eq!(time["clients"][0]["service"], "search");
            assert!(time["clients"][0]["share"].as_f64() > Some(0.7), "{time}");
            assert_eq!(time["commands"][0]["shape"], "index:{id}");
            assert_eq!(time["rough"], is_rough);
            assert_eq!(proxy.get("/").contains("The figures are rough"), is_rough);
            assert!(seconds("search") > 3.0 * seconds("shop") && seconds("shop") > 0.0);

            proxy.reload(&format!("{SERVICES}{}", finding["limit"].as_str().unwrap()));
            proxy.logged("delayed `EVAL ? ? index:{id}`");
            assert!(!proxy.log().contains("delayed `EVAL ? ? quick"));
        });
    }
}
