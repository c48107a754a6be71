//! What a reader of the dashboard sees while the traffic changes.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    chromium::Browser,
    make_seventy_findings,
    support::{Proxy, free_port, start_with, start_with_http},
};

#[test]
fn the_shapes_without_expiry_are_those_that_the_server_has() {
    let (server, proxy) = start_with_http("");
    let mut client = proxy.connect();
    let prefixes: Vec<_> = (1..=30).map(|length| "ab:".repeat(length)).collect();
    for (number, prefix) in prefixes.iter().enumerate() {
        let lines = (0..50).flat_map(|n| {
            let expire = (number % 3 > 0).then(|| format!("EXPIRE {prefix}{n} 600"));
            [format!("HSET {prefix}{n} f v")].into_iter().chain(expire)
        });
        client.pipeline(&Vec::from_iter(lines));
    }
    let lasting = prefixes.iter().filter(|prefix| server.call(&format!("TTL {prefix}7")) == ":-1¶");
    let lasting: Vec<_> = lasting.map(|prefix| format!("{prefix}{{id}}")).collect();
    assert_eq!(lasting.len(), 10);

    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("#summary", "Writes without expiry go to 10 key shapes.");
    browser.wait_until("!document.querySelector('#summary').innerText.includes('checked')");
    let rows = browser.texts("#shapes tbody tr");
    let mut listed: Vec<_> = rows.iter().filter(|row| row.contains("without TTL")).collect();
    listed.sort_by_key(|row| row.find('{'));
    assert_eq!(Vec::from_iter(listed.iter().map(|row| row.lines().next().unwrap())), lasting);
}

#[test]
fn a_scrolled_page_stays_still_and_keeps_the_focus_while_ranks_change() {
    let (_server, proxy) = start_with_http("");
    make_seventy_findings(&proxy);
    let mut browser = Browser::open(&format!("http://{}/?action=warn", proxy.http_address()));
    browser.wait_for("#filtered", "50 of 70");
    browser.resize(1400);
    browser.evaluate("scrollTo(0, 1500)");
    let overtake = |browser: &mut Browser, name: &str, times: usize| {
        let mut client = proxy.connect();
        client.call(&format!("CLIENT SETNAME {name}"));
        for lock in ["order", "cart", "user", "mail", "stock"] {
            client.pipeline(&vec![format!("SETNX lock:{lock}:1 1"); times]);
        }
        let count = format!("{}×", times + 1);
        browser.wait_until(&format!("document.body.innerText.split('{count}').length > 5"));
    };
    for (name, times) in [("app-9", 10), ("app-4", 20), ("app-3", 30)] {
        overtake(&mut browser, name, times);
        assert_eq!(browser.evaluate("scrollY"), 1500, "after {name}");
    }

    let place = "[document.activeElement.text, document.activeElement.getBoundingClientRect().top]";
    browser.evaluate("document.querySelectorAll('.who a')[22].focus({ preventScroll: true })");
    let before = browser.evaluate(place);
    overtake(&mut browser, "app-8", 40);
    // A notice appears above everything else.
    proxy.reload("[limits]\nclients = 99");
    browser.wait_for(".notices", "[limits]");
    let after = browser.evaluate(place);
    assert_eq!(after[0], before[0]);
    assert!((after[1].as_f64().unwrap() - before[1].as_f64().unwrap()).abs() < 1.0, "{after}");
}

#[test]
fn an_exception_is_copied_by_keyboard_and_no_row_outlasts_a_restart() {
    let http = format!("127.0.0.1:{}", free_port());
    let (server, mut proxy) = start_with("", &["--http", &http]);
    proxy.connect().pipeline(&["FLUSHALL", "SETNX lock:old:1 1"]);
    let mut browser = Browser::open(&format!("http://{http}/"));
    browser.wait_for("#findings", "lock:old");
    browser.evaluate(
        "addEventListener('copy', () => { window.copied = getSelection().toString() });
        document.querySelector('.allow summary').focus()",
    );
    ["Enter", "Tab", "Enter"].into_iter().for_each(|key| browser.press(key));
    let copied = browser.evaluate("window.copied");
    assert_eq!(copied, json!(browser.texts("li:has([open]) pre")[0]));

    proxy.reload(copied.as_str().unwrap());
    browser
        .evaluate("document.querySelector('[open]').open = false; document.activeElement.blur()");
    browser.wait_for("#findings", "Allowed");
    assert_eq!(proxy.call("FLUSHALL"), "+OK¶");

    browser.click(".allow summary");
    browser.evaluate("document.querySelector('[open] button').focus()");
    proxy.stop(Signal::TERM);
    let proxy = Proxy::start(&server, "", &["--http", &http]);
    proxy.call("SETNX lock:new:1 1");
    browser.wait_for("#findings", "lock:new");
    assert_eq!(browser.texts(".rows .what code"), ["SETNX lock:new:{id} ?"]);
}
