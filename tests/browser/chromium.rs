//! Drives headless Chromium: the one that CHROMIUM names, or else the one on PATH.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PATIENCE, eventually};

/// One tab, driven by the DevTools protocol: JSON messages that end in NUL.
pub struct Browser {
    chromium: Child,
    channel: BufReader<UnixStream>,
    session: Value,
    /// Script errors, failed loads and violations of the content policy.
    pub errors: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        // Several that start at once on a small machine can each take longer than a test waits.
        static STARTING: Mutex<()> = Mutex::new(());
        let _turn = STARTING.lock();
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
        let mut this = Self { chromium, channel, session, errors: vec![], _profile: profile };

        let mut tab = this.call("Target.createTarget", json!({ "url": "about:blank" }));
        tab["flatten"] = true.into();
        this.session = this.call("Target.attachToTarget", tab)["sessionId"].take();
        this.call("Log.enable", json!({}));
        this.call("Runtime.enable", json!({}));
        this.call("Page.navigate", json!({ "url": url }));
        this.wait_until("location.href != 'about:blank'");
        this
    }

    /// Waits until the element shows this text.
    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, text: &str) {
        let (selector, text) = (json!(selector), json!(text));
        self.wait_until(&format!("document.querySelector({selector})?.innerText.includes({text})"));
    }

    /// A page that is still loading shows only its top, and one that is being left does not answer.
    #[track_caller]
    pub fn wait_until(&mut self, condition: &str) {
        let expression = format!("document.readyState == 'complete' && ({condition})");
        eventually(condition, || {
            let answer = self.try_call("Runtime.evaluate", json!({ "expression": expression }));
            answer.is_ok_and(|answer| answer["result"]["value"] == true)
        });
    }

    /// The text of each element that matches and is visible.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let texts = format!("{all}.filter(it => it.checkVisibility()).map(it => it.innerText)");
        serde_json::from_value(self.evaluate(&texts)).unwrap()
    }

    /// Waits for the element, which may come only with the page's next refresh.
    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        let element = format!("document.querySelector({})", json!(selector));
        self.wait_until(&format!("{element} != null"));
        self.evaluate(&format!("{element}.click()"));
    }

    /// Presses Enter or Tab.
    pub fn press(&mut self, key: &str) {
        let (code, text) = if key == "Enter" { (13, "\r") } else { (9, "") };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({ "type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code });
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn resize(&mut self, width: u32) {
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": true });
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let request = json!({ "expression": expression, "returnByValue": true });
        let mut answer = self.call("Runtime.evaluate", request);
        assert!(answer["exceptionDetails"].is_null(), "{answer}");
        answer["result"]["value"].take()
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.try_call(method, params).unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    fn try_call(&mut self, method: &str, params: Value) -> Result<Value, Value> {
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
            match message["method"].as_str() {
                None if message["error"].is_null() => return Ok(message["result"].take()),
                None => return Err(message["error"].take()),
                Some("Log.entryAdded" | "Runtime.exceptionThrown") => self.errors.push(message),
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
