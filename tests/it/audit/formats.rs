//! Every format of a report says the same.

use super::*;

#[test]
fn whatever_json_lists_is_in_every_other_format() {
    let allow = "[[allow]]\nrule = 'flush'\nreason = 'ticket-12'\n";
    let (_server, mut proxy) = start(&format!("{AUDIT}{allow}"));
    let shapes = ('a'..='l').map(|letter| format!("SET page{letter}:1 some-long-value"));
    let others = ["GET pagea:1", "FLUSHALL", "SETNX lock:1 a", "KEYS *"].map(String::from);
    proxy.connect().pipeline(&Vec::from_iter(shapes.chain(others)));
    proxy.reload(AUDIT);
    proxy.stop(Signal::TERM);

    let args = ["--config", "respguard.toml"];
    let json = search(&proxy, &args);
    assert_eq!(json["headline"], "The configuration would block 1 command");
    let mut facts = Vec::new();
    texts(&json, &mut facts);
    facts.push("The first 10 of 13.");
    assert!(facts.len() > 50 && facts.iter().any(|fact| fact.contains("ticket-12")), "{facts:?}");
    for format in ["text", "html", "junit"] {
        let output = plain(&proxy, format, &args);
        for fact in &facts {
            assert!(output.contains(fact), "{format} lacks {fact:?}:\n{output}");
        }
        assert!(output.find("→ blocked[flush]") < output.find("Busiest"), "{output}");
    }
}

#[test]
fn only_a_whole_log_with_traffic_is_all_clear() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.connect().pipeline(&["SET k v EX 9", "DEL k"]);
    proxy.stop(Signal::TERM);
    let draft = "[[rule]]\nid = 'keep'\naction = 'block'\ncommand = 'DEL'\nmessage = 'No.'";
    fs::write(proxy.path("draft.toml"), draft).unwrap();
    let has_headline = |args: &[&str], headline: &str| {
        for format in ["text", "json", "html", "junit"] {
            let output = plain(&proxy, format, args);
            assert!(output.contains(headline), "{output}");
            assert_eq!(output.contains("All clear"), headline == "All clear", "{output}");
        }
    };
    has_headline(&[], "All clear");
    has_headline(&["--command", "DEL"], "No findings");
    has_headline(&["--user", "nobody"], "Nothing matches");
    has_headline(&["--config", "draft.toml"], "The configuration would block 1 command");
    fs::write(proxy.path("audit.jsonl"), "").unwrap();
    has_headline(&[], "No traffic");
}

#[test]
fn a_finding_is_fixed_only_if_the_whole_traffic_lacks_it() {
    let log = |commands: &[&str]| {
        let (_server, mut proxy) = start(AUDIT);
        proxy.connect().pipeline(commands);
        proxy.stop(Signal::TERM);
        proxy
    };
    let (before, after) = (log(&["FLUSHALL", "SETNX lock:1 a"]), log(&["SETNX lock:2 a"]));
    fs::write(after.path("known.json"), report(&before).to_string()).unwrap();
    let summary = |filter: &[&str]| {
        search(&after, &[&["--baseline", "known.json"], filter].concat())["baseline"]["summary"]
            .take()
    };
    assert_eq!(summary(&[]), "0 new, 1 known, 1 fixed");
    let page = plain(&after, "html", &["--baseline", "known.json"]);
    assert!(page.contains("Fixed since the baseline") && !page.contains("badge block"), "{page}");
    assert_eq!(summary(&["--command", "GET"]), "0 new, 0 known, 0 fixed, 2 not checked");
    fs::write(after.path("audit.jsonl"), "").unwrap();
    assert_eq!(summary(&[]), "0 new, 0 known, 0 fixed, 2 not checked");
}

/// The report without the escapes of HTML and XML.
fn plain(proxy: &Proxy, format: &str, args: &[&str]) -> String {
    let output = run_report(proxy, &[&["--format", format], args].concat()).1;
    let escapes = [("&#34;", "\""), ("&quot;", "\""), ("&#39;", "'"), ("&apos;", "'")];
    let more = [("&#60;", "<"), ("&lt;", "<"), ("&#62;", ">"), ("&gt;", ">")];
    escapes.iter().chain(&more).fold(output, |text, (escape, plain)| text.replace(escape, plain))
}

/// Collects the texts that a reader must find, from any section that has them.
fn texts<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    const FIELDS: &str = "headline explanation name rule shape detail upstream hash ttl_config";
    match value {
        Value::Array(rows) => rows.iter().for_each(|row| texts(row, found)),
        Value::Object(fields) => fields.iter().for_each(|(field, value)| match value.as_str() {
            Some(text) if FIELDS.split(' ').any(|name| name == field) => found.extend(text.lines()),
            _ => texts(value, found),
        }),
        _ => {}
    }
}
