//! A filtered report counts the commands that pass the filter.

use super::*;

const WORKERS: &str = "[[service]]\nname = 'workers'\nclient = 'worker-*'\n";

#[test]
fn a_job_is_named_only_for_keys_that_it_deleted() {
    let (server, mut proxy) = start(&format!("{AUDIT}[rules.mass-delete]\nmax_keys = '1000/min'"));
    let keys: Vec<_> = (1000..5000).map(|number| format!("cart:{number}")).collect();
    server.call(&format!("MSET {} 1", keys.join(" 1 ")));
    let mut job = proxy.connect();
    job.call("CLIENT SETNAME job");
    job.pipeline(&Vec::from_iter(keys.iter().map(|key| format!("DEL {key}"))));
    proxy.finding("mass-delete");
    drop(job);
    proxy.stop(Signal::TERM);

    let (code, output) = run_report(&proxy, &["--key", "cart:43", "--command", "@delete"]);
    assert!(code == 0 && output.contains("Nothing matches") && !output.contains("job"), "{output}");
    let (code, output) = run_report(&proxy, &["--key", "cart:*", "--command", "@delete"]);
    assert!(code == 1 && output.contains("[mass-delete]"), "{output}");
}

#[test]
fn each_instance_of_a_service_has_its_own_count() {
    let (_server, mut proxy) = start(&format!("{AUDIT}level = 'findings'\n{WORKERS}"));
    for worker in 0..8 {
        let mut wire = proxy.connect();
        wire.call(&format!("CLIENT SETNAME worker-{worker}"));
        wire.pipeline(&Vec::from_iter((0..10).map(|n| format!("SETNX lock:{worker}{n} a"))));
    }
    proxy.stop(Signal::TERM);

    let found = |filter: &[&str]| fields(&search(&proxy, filter), &["count", "client_names"]);
    assert_eq!(found(&["--client", "worker-7"]), json!([[10, ["worker-7"]]]));
    assert_eq!(found(&["--client", "worker-2"]), json!([[10, ["worker-2"]]]));
    assert_eq!(found(&["--key", "lock:63"]), json!([[1, ["worker-6"]]]));
    assert_eq!(found(&["--client", "worker-8"]), json!([]));
    assert_eq!(found(&["--service", "workers"])[0][0], 80);
    assert_eq!(found(&[])[0][0], 80);
}

#[test]
fn a_finding_that_a_crash_kept_out_of_the_log_is_counted_from_its_commands() {
    let (_server, mut proxy) = start(AUDIT);
    proxy.connect().pipeline(&["FLUSHALL", "SETNX lock:1 a", "SETNX lock:2 a", "KEYS a*"]);
    proxy.stop(Signal::TERM);
    let names = ["rule", "action", "count", "fix"];
    let whole = fields(&report(&proxy), &names);
    keep_records(&proxy, |record| record["event"] != "finding" && record["event"] != "stop");

    assert_eq!((fields(&report(&proxy), &names), run_report(&proxy, &[]).0), (whole, 1));
}

#[test]
fn a_time_or_a_file_in_the_middle_of_a_run_has_as_many_refusals_as_records() {
    let (_server, mut proxy) = start(AUDIT);
    let mut wire = proxy.connect();
    for _ in 0..30 {
        wire.call("FLUSHALL");
        thread::sleep(std::time::Duration::from_millis(2));
    }
    drop(wire);
    proxy.stop(Signal::TERM);
    let times = pick(&records(&proxy), "command", &["time"]);
    let fifth = times[4][0].as_str().unwrap();
    let counts = |filter: &[&str]| {
        let report = search(&proxy, filter);
        json!([report["traffic"]["commands"], fields(&report, &["count"])])
    };
    assert_eq!(counts(&["--since", fifth]), json!([26, [[26]]]));
    assert_eq!(counts(&["--until", fifth]), json!([5, [[5]]]));
    keep_records(&proxy, |record| record["time"].as_str().unwrap() >= fifth);
    assert_eq!(counts(&[]), json!([26, [[26]]]));
}

#[test]
fn a_finding_behind_a_stronger_verdict_keeps_its_count() {
    let rule = "[[rule]]\nid = 'no-locks'\naction = 'warn'\nkey = 'lock:*'\nmessage = 'No.'\n";
    let (_server, mut proxy) = start(&format!("{AUDIT}{WORKERS}{rule}"));
    for worker in ["worker-1", "worker-2"] {
        let name = format!("CLIENT SETNAME {worker}");
        proxy.connect().pipeline(&[&*name, "SETNX lock:1 a", "KEYS a*", "KEYS b*"]);
    }
    proxy.stop(Signal::TERM);

    let found = |filter: &[&str]| fields(&search(&proxy, filter), &["rule", "count"]);
    assert_eq!(
        found(&[]),
        json!([["keys", 2], ["keys", 2], ["no-locks", 2], ["nx-without-expiry", 2]])
    );
    for rule in ["no-locks", "nx-without-expiry"] {
        assert_eq!(found(&["--rule", rule, "--client", "worker-2"]), json!([[rule, 1]]));
    }
    let (_, output) = run_report(&proxy, &["--client", "worker-2", "--rule", "keys"]);
    assert!(output.contains("does not tell which commands gave 2 findings"), "{output}");
}

#[test]
fn no_command_counts_twice_when_shapes_fold_or_the_proxys_table_overflows() {
    let (_server, mut proxy) = start(AUDIT);
    let word = |n: usize| ["ba", "de", "ki", "lo", "mu", "na", "pe", "ri", "so", "tu"][n % 10];
    let folding =
        (0..100).map(|n| format!("SETNX post:{}{}-n-{} a", word(n), word(n / 10), word(n)));
    proxy.connect().pipeline(&Vec::from_iter(folding));
    let named = (0..4000).flat_map(|n| [format!("CLIENT SETNAME test-{n}"), "SETNX k a".into()]);
    proxy.connect().pipeline(&Vec::from_iter(named));
    proxy.stop(Signal::TERM);

    let found = fields(&report(&proxy), &["shape", "count"]);
    let counts = found.as_array().unwrap().iter().map(|row| row[1].as_u64().unwrap());
    assert_eq!((counts.sum::<u64>(), &found[0]), (4100, &json!(["post:{id}", 100])));
}

#[test]
fn a_ttl_that_was_not_needed_and_a_silenced_rewrite_are_no_findings() {
    let policy = "[[ttl]]\nprefix = 'cart:'\nttl = '1h'\n\
                  [[allow]]\nrule = 'keys'\nkeep_rewrite = true\nreason = 'known'";
    let (server, mut proxy) = start(&format!("{AUDIT}{policy}"));
    server.connect().pipeline(&["HSET cart:1 a 1", "EXPIRE cart:1 600"]);
    proxy.connect().pipeline(&["HSET cart:1 b 1", "KEYS *"]);
    proxy.stop(Signal::TERM);
    assert_eq!(report(&proxy)["findings"], json!([]));
}

#[test]
fn rotated_and_gzipped_files_of_two_endpoints_add_up() {
    let servers = [Server::start(&[]), Server::start(&[])];
    let ports = [free_port(), free_port()];
    let endpoint = |at: usize, name: &str| {
        let (listen, upstream) = (ports[at], servers[at].address());
        format!(
            "[[endpoint]]\nname = '{name}'\nlisten = '127.0.0.1:{listen}'\nupstream = '{upstream}'\n"
        )
    };
    let config = format!(
        "{AUDIT}max_size = '16kb'\nkeep = 100\n{}{}",
        endpoint(0, "cache"),
        endpoint(1, "queue")
    );
    let mut command = respguard();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("respguard.toml"), config).unwrap();
    let mut proxy = Process::spawn(command.args(["--config", "respguard.toml"]), folder);
    let [mut cache, mut queue] = ports.map(|port| {
        proxy.logged(&format!("listening on 127.0.0.1:{port}"));
        Wire::connect(&format!("127.0.0.1:{port}"))
    });
    cache.pipeline(&Vec::from_iter((0..600).map(|n| format!("SETNX lock:{n} a"))));
    queue.pipeline(&Vec::from_iter((0..300).map(|n| format!("SETNX lock:{n} a"))));
    eventually("a rotated file is compressed", || {
        let mut names = fs::read_dir(proxy.path("")).unwrap().map(|it| it.unwrap().path());
        names.any(|name| name.extension().is_some_and(|it| it == "gz"))
    });
    queue.call("FLUSHALL");
    drop((cache, queue));
    proxy.stop(Signal::TERM);

    let all = search(&proxy, &[]);
    assert_eq!((&all["traffic"]["commands"], &all["notices"]), (&json!(901), &Value::Null));
    assert_eq!(all["traffic"]["servers"].as_array().unwrap().len(), 2);
    assert_eq!(
        all["traffic"]["busiest_endpoints"],
        json!([{"name": "cache", "count": 600}, {"name": "queue", "count": 301}])
    );
    let found = |filter: &[&str]| fields(&search(&proxy, filter), &["count"]);
    assert_eq!(found(&[]), json!([[1], [600], [300]]));
    assert_eq!(found(&["--endpoint", "queue"]), json!([[1], [300]]));
    assert_eq!(found(&["--endpoint", "cache", "--key", "lock:5??"]), json!([[100]]));
    assert_eq!(run_report(&proxy, &["--verify"]).0, 0);
}

/// These fields of each finding.
fn fields(report: &Value, names: &[&str]) -> Value {
    let row = |finding: &Value| Value::from_iter(names.iter().map(|&name| finding[name].clone()));
    report["findings"].as_array().unwrap().iter().map(row).collect()
}

fn keep_records(proxy: &Proxy, keep: impl FnMut(&Value) -> bool) {
    let lines = records(proxy).into_iter().filter(keep).map(|record| format!("{record}\n"));
    fs::write(proxy.path("audit.jsonl"), String::from_iter(lines)).unwrap();
}
