//! Uses the dashboard and the HTML report in a browser.

#[path = "browser/chromium.rs"]
mod chromium;
#[path = "browser/live.rs"]
mod live;
#[path = "it/support/mod.rs"]
pub mod support;

use chromium::Browser;
use rustix::process::Signal;
use serde_json::{Value, json};
use support::{Proxy, eventually, free_port, respguard, start_with, start_with_http};

const NAME: &str = "<img/src=x/onerror=window.injected=1>";
const KEY: &str = "</code><script>window.injected=1</script>";
const IS_INJECTED: &str =
    "'injected' in window || !!document.querySelector('body :is(img, script)')";
const OVERFLOWS: &str =
    "document.documentElement.scrollWidth > document.documentElement.clientWidth";
/// The pairs of visible texts that are drawn over each other.
const OVERLAPPING_TEXTS: &str = "{
    const [texts, walker] = [[], document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT)];
    while (walker.nextNode()) {
        const [node, range] = [walker.currentNode, new Range()];
        range.selectNodeContents(node);
        if (node.data.trim() && node.parentElement.checkVisibility() && !node.parentElement.closest('.route'))
            texts.push(...[...range.getClientRects()].map(box => ({ node, box })));
    }
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
    texts.flatMap((a, at) => texts.slice(at + 1)
        .filter(b => a.node != b.node && overlap(a.box, b.box)).map(b => [a.node.data, b.node.data]))
}";

#[test]
fn the_dashboard_updates_live_and_keeps_markup_as_text() {
    let (_server, mut proxy) = start_with_http("");
    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("h1", "Waiting for traffic");
    browser.wait_for("#welcome", &proxy.address);
    browser.evaluate("window.loadedOnce = true");
    let suggestion = browser.evaluate("document.querySelector('#welcome pre').innerText");
    for line in suggestion.as_str().unwrap().lines() {
        proxy.call(line.splitn(4, ' ').last().unwrap());
    }
    browser.wait_for("#findings", "respguard:hello");

    misbehave(&proxy);
    browser.wait_for("#findings", "Blocked");
    browser.wait_for("#findings", NAME);
    browser.wait_for("#clients", NAME);
    browser.wait_for("#commands", "SETNX");
    browser.wait_for("#shapes", "100% without TTL");
    browser.wait_for("#hot-keys", &respguard::guard::shape(KEY.as_bytes()));
    eventually("the chart has a line", || {
        browser
            .evaluate("document.querySelector('#throughput .primary .line').getTotalLength() > 0")
            == true
    });

    // A rule that sorts first arrives, and what the reader unfolded further down stays open.
    browser.click(".unfold summary");
    proxy.call("KEYS *");
    browser.wait_for("#findings", "Rewritten");
    assert_eq!(browser.texts("article:has([open]) h2"), ["nx-without-expiry"]);

    assert_eq!(browser.evaluate("window.loadedOnce"), true);
    assert_eq!(browser.evaluate(IS_INJECTED), false);
    assert_eq!(browser.errors, Vec::<Value>::new());

    proxy.stop(Signal::TERM);
    browser.wait_for(".notices", "respguard does not answer");
    assert_eq!(browser.texts("#state .badge"), ["Disconnected"]);
    assert_eq!(browser.evaluate("document.title"), "Disconnected · respguard");
}

#[test]
fn the_dashboard_follows_the_colour_scheme_and_fits_a_phone() {
    let (_server, proxy) = start_with_http("mode = 'observe'");
    proxy.connect().pipeline(&["FLUSHALL", "KEYS *"]);
    proxy.reload("[[allow]]\nrule = 'keys'\nreason = 'a small database'");
    misbehave(&proxy);
    // Enough for the key to stay hot while the browser waits for its turn to start.
    proxy.connect().pipeline(&["GET storefront:catalogue:product:recommendations:weekly:7"; 99]);
    proxy.connect().pipeline(&[&format!("CLIENT SETNAME {}", "w".repeat(200)), "FLUSHDB"]);
    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("#clients", "www");
    browser.wait_for("#hot-keys", "To show the name");
    browser.click(".allow summary");

    for (scheme, is_light) in [("light", true), ("dark", false)] {
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        browser.call("Emulation.setEmulatedMedia", json!({ "features": features }));
        let red = "getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/)[0]";
        assert_eq!(browser.evaluate(&format!("{red} > 127")), is_light);
    }
    for width in [320, 390, 800, 1400] {
        browser.resize(width);
        assert_eq!(browser.evaluate(OVERFLOWS), false, "at {width} pixels");
        let is_cut = "it => it.scrollWidth > it.clientWidth";
        let cut =
            format!("[...document.querySelectorAll('.bars span, pre, dt, dd')].some({is_cut})");
        assert_eq!(browser.evaluate(&cut), false, "at {width} pixels");
        assert_eq!(browser.evaluate(OVERLAPPING_TEXTS), json!([]), "at {width} pixels");
    }
}

#[test]
fn findings_are_searched_and_filtered_through_the_address() {
    let (_server, proxy) = start_with_http("[[service]]\nname = 'checkout'\nclient = 'app-0'");
    make_seventy_findings(&proxy);
    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("#summary", "70 findings from 1 service and 9 clients");

    browser.click("#findings a[href='?client=app-7']");
    browser.wait_for("#filtered", "7 of 70");
    assert_eq!(browser.texts(".rows .who a"), ["app-7"; 7]);

    browser.click(".allow summary");
    browser.evaluate("document.querySelector('#search').focus()");
    browser.call("Input.insertText", json!({ "text": "LOCK:mail" }));
    browser.wait_for("#filtered", "1 of 70");
    assert_eq!(browser.texts(".rows .what code"), ["SETNX lock:mail:{id} ?"]);
    assert_eq!(browser.evaluate("document.activeElement.value"), "LOCK:mail");

    for (menu, value) in [("client", ""), ("service", "checkout"), ("action", "block")] {
        let menu = format!("document.querySelector('#menu-{menu}')");
        let event = "new Event('input', { bubbles: true })";
        browser.evaluate(&format!("{menu}.value = '{value}'; {menu}.dispatchEvent({event})"));
    }
    browser.wait_for("#no-match", "No finding passes");
    assert_eq!(browser.evaluate("location.search"), "?q=LOCK%3Amail&service=checkout&action=block");

    let address = format!("http://{}/?service=checkout&rule=flush", proxy.http_address());
    browser.call("Page.navigate", json!({ "url": address }));
    browser.wait_for("#filtered", "2 of 70");
    assert_eq!(browser.evaluate("document.querySelector('#menu-rule').value"), "flush");
    assert_eq!(browser.errors, Vec::<Value>::new());
}

#[test]
fn a_selection_and_an_open_row_are_held_while_rows_reorder() {
    let (_server, proxy) = start_with_http("");
    make_seventy_findings(&proxy);
    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("#summary", "70 findings");
    let (first, last) = ("article:first-child", "article:last-child");
    let select = format!(
        "const rows = document.querySelectorAll('{first} li');
        getSelection().setBaseAndExtent(rows[0], 0, rows[1], rows[1].childNodes.length)"
    );
    browser.evaluate(&select);
    browser.click(&format!("{last} .allow summary"));
    let selected = browser.evaluate("getSelection().toString()");
    let open = browser.texts("li:has([open]) pre");
    assert!(selected.as_str().unwrap().contains("app-0") && open[0].contains("app-0"), "{open:?}");

    // Other clients overtake both rows, a selected row's count grows, and a new rule appears.
    for (name, times) in [("app-0", 1), ("app-9", 9), ("app-8", 8), ("app-7", 7), ("new", 20)] {
        let mut client = proxy.connect();
        client.call(&format!("CLIENT SETNAME {name}"));
        (0..times).for_each(|_| _ = client.pipeline(&["FLUSHALL", "SETNX lock:mail:1 1"]));
    }
    proxy.call("KEYS *");
    browser.wait_for("#findings", "Rewritten");
    assert_eq!(browser.evaluate("getSelection().toString()"), selected);
    assert_eq!(browser.texts("li:has([open]) pre"), open);

    browser.evaluate("getSelection().removeAllRanges()");
    browser.wait_for(&format!("{first} li"), "20×");
    assert_eq!(browser.texts(&format!("{first} .who a")), ["new", "app-9", "app-8"]);
    assert_eq!(browser.texts("li:has([open]) pre"), open);
    assert!(
        browser
            .texts(".rows .figure small")
            .iter()
            .all(|it| it.ends_with("ago") || it == "just now")
    );
}

#[test]
fn trouble_shows_in_the_title_and_in_the_header_of_a_scrolled_page() {
    let (mut server, proxy) = start_with_http("mode = 'observe'");
    make_seventy_findings(&proxy);
    proxy.reload("mode = 'enforce'");
    proxy.call("FLUSHALL");
    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("#state", "Live");
    assert_eq!(browser.texts("#summary dl div")[..2], ["Blocked\n1", "Would block\n20"]);
    browser.evaluate("scrollTo(0, 900)");

    server.stop(Signal::KILL);
    std::fs::write(proxy.path("respguard.toml"), "mode = 'enfroce'").unwrap();
    browser.wait_until("document.title.startsWith('Redis is down · Config rejected')");
    assert_eq!(browser.texts("#state .badge"), ["Redis is down", "Config rejected"]);
    let top = "document.querySelector('#state').getBoundingClientRect().top";
    assert_eq!(browser.evaluate(&format!("scrollY > 500 && {top} >= 0")), true);
}

#[test]
fn a_browser_logs_in_once_and_a_changed_token_is_no_outage() {
    let (token, http) = ("correct-horse-battery", format!("127.0.0.1:{}", free_port()));
    let (server, mut proxy) = start_with(&format!("[http]\ntoken = '{token}'"), &["--http", &http]);
    let mut browser = Browser::open(&format!("http://me:{token}@{http}/"));
    browser.wait_for("h1", "Waiting for traffic");
    proxy.call("FLUSHALL");
    browser.wait_for("h1", "1 problem to fix");
    browser.evaluate("document.querySelector('#search').focus()");
    browser.call("Input.insertText", json!({ "text": "nothing" }));
    browser.wait_for("#filtered", "0 of 1");

    proxy.stop(Signal::TERM);
    let _proxy = Proxy::start(&server, "[http]\ntoken = 'another-long-token'", &["--http", &http]);
    browser.wait_for("#state", "Not signed in");
    assert_eq!(browser.evaluate("document.title"), "Not signed in · respguard");
}

#[test]
fn the_report_stands_alone_and_keeps_markup_as_text() {
    let (_server, mut proxy) = start_with_http("[audit]\npath = 'audit.jsonl'");
    misbehave(&proxy);
    proxy.stop(Signal::TERM);
    let mut browser = open_report(&proxy, &["--key", "<*"]);
    browser.wait_for("#filter", "<*");
    browser.wait_for("#matches", KEY);
    browser.wait_for("#findings", NAME);
    let radius = "getComputedStyle(document.querySelector('.card')).borderRadius";
    assert_ne!(browser.evaluate(radius), "0px", "the style applies");
    assert_eq!(browser.evaluate(IS_INJECTED), false);
    assert_eq!(browser.errors, Vec::<Value>::new());
}

#[test]
fn the_report_prints_every_finding() {
    let (_server, mut proxy) = start_with_http("[audit]\npath = 'audit.jsonl'");
    make_seventy_findings(&proxy);
    proxy.stop(Signal::TERM);
    let mut browser = open_report(&proxy, &[]);
    browser.wait_for("#summary", "70 findings");
    assert_eq!(browser.texts("#findings li").len(), 10);
    browser.call("Emulation.setEmulatedMedia", json!({ "media": "print" }));
    browser.resize(700);
    assert_eq!(browser.texts("#findings li").len(), 70);
    assert_eq!(browser.texts("#findings pre").len(), 70);
    assert_eq!(browser.evaluate(OVERFLOWS), false);
}

fn open_report(proxy: &Proxy, args: &[&str]) -> Browser {
    let mut report = respguard();
    report.arg("report").arg(proxy.path("audit.jsonl")).args(["--format", "html"]).args(args);
    std::fs::write(proxy.path("report.html"), report.output().unwrap().stdout).unwrap();
    Browser::open(&format!("file://{}", proxy.path("report.html").display()))
}

/// Seven from each of ten clients.
fn make_seventy_findings(proxy: &Proxy) {
    for number in 0..10 {
        let mut client = proxy.connect();
        client.call(&format!("CLIENT SETNAME app-{number}"));
        client.pipeline(&["FLUSHALL", "FLUSHDB"]);
        for lock in ["order", "cart", "user", "mail", "stock"] {
            client.call(&format!("SETNX lock:{lock}:{number} 1"));
        }
    }
}

fn misbehave(proxy: &Proxy) {
    let mut client = proxy.connect();
    assert_eq!(client.call(&format!("CLIENT SETNAME {NAME}")), "+OK¶");
    client.call("FLUSHALL");
    for key in [KEY; 6].into_iter().chain(["lock:order", "lock:cart", "lock:user", "lock:mail"]) {
        client.call(&format!("SETNX {key} 1"));
    }
}
