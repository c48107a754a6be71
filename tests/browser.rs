//! Drives the dashboard and the HTML report in headless Chromium: CHROMIUM, or else the one on PATH.

#[path = "it/support/mod.rs"]
pub mod support;

use std::{
    env,
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use support::{PATIENCE, Proxy, eventually, respguard, start_with_http};
use tempfile::TempDir;

const NAME: &str = "<img/src=x/onerror=window.injected=1>";
const KEY: &str = "</code><script>window.injected=1</script>";
const IS_INJECTED: &str =
    "'injected' in window || !!document.querySelector('body :is(img, script)')";
const OVERFLOWS: &str =
    "document.documentElement.scrollWidth > document.documentElement.clientWidth";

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
    browser.evaluate("document.querySelector('details summary').click()");
    proxy.call("KEYS *");
    browser.wait_for("#findings", "Rewritten");
    let open = "document.querySelector('details[open]').closest('article').id";
    assert_eq!(browser.evaluate(open), "warn-nx-without-expiry-true");

    assert_eq!(browser.evaluate("window.loadedOnce"), true);
    assert_eq!(browser.evaluate(IS_INJECTED), false);
    assert_eq!(browser.complaints, Vec::<Value>::new());

    proxy.stop(Signal::TERM);
    browser.wait_for(".notices", "respguard does not answer");
}

#[test]
fn the_dashboard_follows_the_colour_scheme_and_fits_a_phone() {
    let (_server, proxy) = start_with_http("");
    misbehave(&proxy);
    proxy.connect().pipeline(&[&format!("CLIENT SETNAME {}", "w".repeat(200)), "FLUSHDB"]);
    let mut browser = Browser::open(&format!("http://{}/", proxy.http_address()));
    browser.wait_for("#clients", "www");

    for (scheme, is_light) in [("light", true), ("dark", false)] {
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        browser.call("Emulation.setEmulatedMedia", json!({ "features": features }));
        let red = "getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/)[0]";
        assert_eq!(browser.evaluate(&format!("{red} > 127")), is_light);
    }
    for width in [320, 390, 800, 1400] {
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": true });
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        assert_eq!(browser.evaluate(OVERFLOWS), false, "at {width} pixels");
    }
}

#[test]
fn a_browser_logs_in_once_with_the_token() {
    let (_server, proxy) = start_with_http("[http]\ntoken = 'correct-horse-battery'");
    let address = format!("http://me:correct-horse-battery@{}/", proxy.http_address());
    let mut browser = Browser::open(&address);
    browser.wait_for("h1", "Waiting for traffic");
    proxy.call("FLUSHALL");
    browser.wait_for("h1", "1 problem to fix");
}

#[test]
fn the_report_stands_alone_and_keeps_markup_as_text() {
    let (_server, mut proxy) = start_with_http("[audit]\npath = 'audit.jsonl'");
    misbehave(&proxy);
    proxy.stop(Signal::TERM);
    let mut report = respguard();
    report.arg("report").arg(proxy.path("audit.jsonl")).args(["--format", "html", "--key", "<*"]);
    std::fs::write(proxy.path("report.html"), report.output().unwrap().stdout).unwrap();

    let mut browser = Browser::open(&format!("file://{}", proxy.path("report.html").display()));
    browser.wait_for("#matches", KEY);
    browser.wait_for("#findings", NAME);
    let radius = "getComputedStyle(document.querySelector('.card')).borderRadius";
    assert_ne!(browser.evaluate(radius), "0px", "the style applies");
    assert_eq!(browser.evaluate(IS_INJECTED), false);
    assert_eq!(browser.complaints, Vec::<Value>::new());
}

fn misbehave(proxy: &Proxy) {
    let mut client = proxy.connect();
    assert_eq!(client.call(&format!("CLIENT SETNAME {NAME}")), "+OK¶");
    client.call("FLUSHALL");
    for key in [KEY; 6].into_iter().chain(["lock:order", "lock:cart", "lock:user", "lock:mail"]) {
        client.call(&format!("SETNX {key} 1"));
    }
}

/// One tab, driven by the DevTools protocol: JSON messages that end in NUL.
struct Browser {
    chromium: Child,
    channel: BufReader<UnixStream>,
    session: Value,
    /// Script errors, failed loads and violations of the content policy.
    complaints: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    fn open(url: &str) -> Self {
        let (profile, (ours, theirs)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        // Chromium wants the channel on descriptors 3 and 4.
        let chromium = Command::new("sh")
            .args(["-c", r#"exec "$@" 3<&0 4<&0 </dev/null >/dev/null 2>&1"#, "sh"])
            .arg(env::var_os("CHROMIUM").unwrap_or("chromium".into()))
            .args(["--headless", "--remote-debugging-pipe", "--no-first-run", "--disable-gpu"])
            .args(["--disable-background-networking", "--disable-component-update"])
            .args(["--disable-sync", "--disable-quic"])
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .unwrap();
        let (channel, session) = (BufReader::new(ours), Value::Null);
        let mut this = Self { chromium, channel, session, complaints: vec![], _profile: profile };

        let mut tab = this.call("Target.createTarget", json!({ "url": "about:blank" }));
        tab["flatten"] = true.into();
        this.session = this.call("Target.attachToTarget", tab)["sessionId"].take();
        this.call("Log.enable", json!({}));
        this.call("Runtime.enable", json!({}));
        this.call("Page.navigate", json!({ "url": url }));
        this
    }

    /// Waits until the element shows this text.
    #[track_caller]
    fn wait_for(&mut self, selector: &str, text: &str) {
        let (selector, text) = (json!(selector), json!(text));
        let shows = format!("document.querySelector({selector})?.innerText.includes({text})");
        eventually(&shows, || self.evaluate(&shows) == true);
    }

    fn evaluate(&mut self, expression: &str) -> Value {
        let request = json!({ "expression": expression, "returnByValue": true });
        let mut answer = self.call("Runtime.evaluate", request);
        assert!(answer["exceptionDetails"].is_null(), "{answer}");
        answer["result"]["value"].take()
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": params });
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        self.channel.get_mut().write_all(format!("{request}\0").as_bytes()).expect(NO_CHROMIUM);
        loop {
            let mut bytes = Vec::new();
            self.channel.read_until(0, &mut bytes).expect(NO_CHROMIUM);
            bytes.pop().expect(NO_CHROMIUM);
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            assert!(message["error"].is_null(), "{method}: {message}");
            match message["method"].as_str() {
                None => return message["result"].take(),
                Some("Log.entryAdded" | "Runtime.exceptionThrown") => self.complaints.push(message),
                Some(_) => {}
            }
        }
    }
}

const NO_CHROMIUM: &str = "Chromium does not answer; put it on PATH, or name it in CHROMIUM";

impl Drop for Browser {
    /// Chromium exits, with all its processes, when the channel closes.
    fn drop(&mut self) {
        _ = self.channel.get_ref().shutdown(std::net::Shutdown::Both);
        _ = self.chromium.wait();
    }
}
