//! Runs a fleet of proxies under checked load for a long time, with every feature on: `make soak`.
//!
//! SOAK_MINUTES sets the length. SOAK_BINARY names another build of the proxy to run.

#![cfg(target_os = "linux")]

mod client;
mod connection;
mod operator;
mod servers;
#[path = "../it/support/mod.rs"]
pub mod support;
mod user;

use std::{
    array, env, fs,
    path::Path,
    process::Command,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use client::{CLIENTS, Client, Run};
use connection::{CONNECTIONS, Endpoint, REPLIES};
use rustix::process::Signal;
use servers::Servers;
use support::{Proxy, Server, SetOnDrop, eventually, respguard};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

const PROXIES: usize = 3;

/// For each proxy. It is below a proxy's share of the clients, so connections are reclaimed all the time.
const UPSTREAM_CONNECTIONS: usize = 32;

/// The run has this many steps. Each takes a sample and reloads one proxy.
const STEPS: u32 = 120;

/// Counters that must have moved, or else the load has missed a feature.
const FEATURES: [&str; 5] = [
    "respguard_shared_commands_total",
    "respguard_upstream_connections_reclaimed_total",
    r#"respguard_ttl_attachments_total{outcome="ok"}"#,
    "respguard_undo_saved_keys_total",
    r#"respguard_walks_total{outcome="ok"}"#,
];

#[derive(Clone, Copy)]
struct Sample {
    megabytes: u64,
    descriptors: u64,
}

#[test]
fn every_reply_is_right_and_resources_level_off() {
    let minutes = env::var("SOAK_MINUTES").map_or(30.0, |minutes| minutes.parse().unwrap());
    let mut servers = Servers::start();
    let store = Server::start(&[]);
    let secrets = tempfile::tempdir().unwrap();
    let (tls_config, tls) = tls(secrets.path());
    let audit_key = secrets.path().join("audit.key");
    fs::write(&audit_key, "the key that seals the audit logs").unwrap();
    let plain = config(&servers, &store, &audit_key);
    let configs: [_; PROXIES] = [format!("{plain}{tls_config}"), plain.clone(), plain];
    let mut proxies = configs.each_ref().map(|config| {
        Proxy::launch_with(binary(), config, &["--workers", "2", "--http", "127.0.0.1:0"])
    });
    for proxy in &proxies {
        proxy.logged("is at");
        proxy.logged("joined the fleet");
    }
    let run = &Run {
        start: Instant::now(),
        proxies: array::from_fn(|index| Endpoint {
            address: proxies[index].address.clone(),
            tls: (index == 0).then(|| tls.clone()),
        }),
        failovers: 0.into(),
        kills: 0.into(),
        rotations: 0.into(),
        stop: false.into(),
    };

    let mut samples = Vec::new();
    let closed: u64 = thread::scope(|scope| {
        let stop = SetOnDrop(&run.stop);
        let spawn = |id| {
            let thread = thread::Builder::new().name(format!("client {id}"));
            thread.spawn_scoped(scope, move || Client::new(run, id).work()).unwrap()
        };
        let clients: Vec<_> = (0..CLIENTS).map(spawn).collect();
        for step in 1..=STEPS {
            let due = Duration::from_secs_f64(minutes * 60.0) * step / STEPS;
            thread::sleep(due.saturating_sub(run.start.elapsed()));
            assert!(!clients.iter().any(|client| client.is_finished()), "a client has failed");
            samples.push(sample(&proxies, run));
            let turn = step as usize % PROXIES;
            proxies[turn].reload(&format!("{}{}", configs[turn], changing_policy(step)));
            operator::act(step, &mut servers, &proxies, run);
        }
        drop(stop);
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    println!("{STEPS} reloads; {closed} connections closed or refused, each with a cause");
    println!("{} replies a second", REPLIES.load(Relaxed) / run.start.elapsed().as_secs().max(1));

    for (index, proxy) in proxies.iter_mut().enumerate() {
        println!("proxy {index}: {} s of CPU", proxy.cpu_ticks() / 100);
        for feature in FEATURES {
            println!("{feature} {}", proxy.metric(feature));
            assert!(proxy.metric(feature) > 0.0, "{feature} has not moved");
        }
        proxy.finding("slow-down");
        eventually("the store is up", || proxy.metric("respguard_fleet_store_up") == 1.0);
        for gauge in ["respguard_connections", "respguard_buffered_bytes"] {
            eventually(&format!("{gauge} is 0"), || proxy.metric(gauge) == 0.0);
        }
        assert_eq!(proxy.metric("respguard_audit_lost_records_total"), 0.0);
        assert!(proxy.stop(Signal::TERM).success());
        verify_audit_log(proxy, &audit_key);
        assert_changes_were_copied(proxy, &servers);
        assert_level(&samples.iter().map(|all| all[index]).collect::<Vec<_>>());
    }
}

fn binary() -> Command {
    env::var_os("SOAK_BINARY").map_or_else(respguard, Command::new)
}

fn config(servers: &Servers, store: &Server, audit_key: &Path) -> String {
    let (sentinels, store) = (servers.sentinels(), store.address());
    format!(
        "[sentinel]\nprimary = 'main'\nsentinels = {sentinels:?}\n\
         [fleet]\nstore = 'redis://{store}'\n\
         [limits]\nupstream_connections = {UPSTREAM_CONNECTIONS}\n\
         [audit]\npath = 'audit.jsonl'\nkey_file = {audit_key:?}\nmax_size = '4mb'\nkeep = 9999\n\
         [undo]\npath = 'undo'\nkeys = 'kept:*'\nchanges = 'cart:*'\nkeep = '2m'\n\
         [[ttl]]\nprefix = 'cache:'\nttl = 4999\n\
         [[rule]]\nid = 'slow-down'\naction = 'delay'\nclient = 'soak-7?'\nrate = '200/s'\n\
         per = 'all'\nmessage = 'Ten clients take turns.'\n"
    )
}

/// Makes each reload a real change, though none that alters a reply.
fn changing_policy(step: u32) -> String {
    format!(
        "[[ttl]]\nprefix = 'unused:{step}:'\nttl = '1m'\n\
         [[rule]]\nid = 'echo'\naction = 'warn'\ncommand = 'ECHO'\nmessage = 'Step {step}.'\n"
    )
}

/// The proxy's `[tls]` section, and a client that trusts its certificate.
fn tls(folder: &Path) -> (String, Arc<ClientConfig>) {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let (cert, key) = (folder.join("proxy.crt"), folder.join("proxy.key"));
    fs::write(&cert, identity.cert.pem()).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    #[expect(deprecated, reason = "there is only one provider")]
    let client = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    (format!("[tls]\ncert = {cert:?}\nkey = {key:?}\n"), Arc::new(client))
}

fn sample(proxies: &[Proxy; PROXIES], run: &Run) -> [Sample; PROXIES] {
    let samples = proxies.each_ref().map(|proxy| Sample {
        megabytes: proxy.megabytes("VmRSS"),
        descriptors: proxy.descriptors() as u64,
    });
    println!(
        "{:4} s: {} replies, {} connections, {:?} MB, {:?} descriptors",
        run.start.elapsed().as_secs(),
        REPLIES.load(Relaxed),
        CONNECTIONS.load(Relaxed),
        samples.map(|sample| sample.megabytes),
        samples.map(|sample| sample.descriptors),
    );
    samples
}

/// Compares the medians of the second and the last third. The first is for warming up.
fn assert_level(samples: &[Sample]) {
    let medians = |measure: fn(&Sample) -> u64| {
        [1, 2].map(|third| {
            let third = samples.chunks(samples.len() / 3).nth(third).unwrap();
            let mut values: Vec<_> = third.iter().map(measure).collect();
            values.sort_unstable();
            values[values.len() / 2]
        })
    };
    let [before, after] = medians(|sample| sample.megabytes);
    assert!(after <= before + before / 10 + 1, "memory grew from {before} to {after} MB");
    // Clients choose a proxy at random after each failover, so its share of them varies.
    let [before, after] = medians(|sample| sample.descriptors);
    assert!(after <= before + CLIENTS as u64 / 4, "descriptors grew from {before} to {after}");
}

fn assert_changes_were_copied(proxy: &Proxy, servers: &Servers) {
    let mut restore = binary();
    restore.arg("restore").arg(proxy.path("undo"));
    restore.args(["--upstream", &servers.primary(), "--key", "cart:*", "--replace"]);
    let output = restore.output().unwrap();
    let listing = String::from_utf8_lossy(&output.stdout);
    assert!(listing.contains("replace  cart:"), "no change can be undone: {output:?}");
}

fn verify_audit_log(proxy: &Proxy, key: &Path) {
    let files = fs::read_dir(proxy.path("")).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> =
        files.filter(|path| path.to_string_lossy().contains("/audit.jsonl")).collect();
    assert!(files.len() > 1, "the audit log was never rotated");
    let mut verify = binary();
    let output =
        verify.args(["report", "--verify", "--key-file"]).arg(key).args(&files).output().unwrap();
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
