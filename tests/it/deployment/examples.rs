//! The example policies, and the manual's page on incidents.

use std::{fs, path::Path, process::Command};

use respguard::config::{Source, Topology};

use crate::{restore::task::Finished, support::*};

const PRODUCTION: &str = include_str!("../../../config/production.toml");
const INCIDENTS: &str = include_str!("../../../docs/incidents.md");

#[test]
fn the_page_on_incidents_works_with_the_production_policy() {
    needs_all_rights();
    let (server, proxy) = start_with_http(PRODUCTION);
    let (script, mut tables) = (blocks("sh").collect::<Vec<_>>().join("\n"), blocks("toml"));
    let mut commands = script.lines().map(String::from);
    let mut next_step = |more: &str| run(&(commands.next().unwrap() + more), &server, &proxy);
    let sessions: Vec<_> = (0..50).map(|n| format!("session:{}", 1000 + n)).collect();
    let mut client = proxy.connect();
    client.pipeline(&sessions.iter().map(|key| format!("SET {key} v")).collect::<Vec<_>>());
    client.pipeline(&["CLIENT SETNAME cleanup", &format!("DEL {}", sessions.join(" "))]);
    eventually("the delete is audited", || {
        fs::read_to_string(proxy.path("audit.jsonl")).unwrap().contains("\"DEL\"")
    });

    next_step("").says(0, &["cleanup", "DEL"]);
    let limit = "[rules.mass-delete]\naction = \"block\"\nmax_keys = \"10000/min\"";
    let stricter = PRODUCTION.replace(limit, &tables.next().unwrap());
    proxy.reload(&stricter);
    let many: Vec<_> = (0..101).map(|n| format!("cart:{n}")).collect();
    assert!(client.call(&format!("DEL {}", many.join(" "))).contains("respguard[mass-delete]"));
    next_step(" --apply").says(0, &[]);
    assert_eq!(server.call("DBSIZE"), ":50¶");

    next_step("").says(0, &["session:{id}"]);
    next_step("").says(1, &["Key shapes by bytes written", "session:{id}", "mass-delete"]);
    next_step("").says(0, &[]);
    assert!(server.connect().integer("TTL session:1000") > 0);

    server.call("ACL SETUSER oncall on >secret +@all");
    let raise = || proxy.connect().pipeline(&["AUTH oncall secret", "CONFIG SET maxmemory 4gb"]);
    assert!(raise()[1].contains("respguard[server-admin]"));
    let exception = tables.next().unwrap().replace("until = 20", "until = 21");
    proxy.reload(&format!("{stricter}\n{exception}"));
    next_step("").says(0, &["Raising maxmemory"]);
    assert_eq!(raise()[1], "+OK¶");
    assert_eq!((commands.next(), tables.next()), (None, None), "the page has an untested step");
}

#[test]
fn people_at_the_console_can_only_look() {
    needs_all_rights();
    let (server, proxy) = start(include_str!("../../../config/console.toml"));
    server.call("HSET user:1 name Ann");
    let mut client = proxy.connect();
    for line in ["HGETALL user:1", "TTL user:1", "SCAN 0", "KEYS user:*", "DBSIZE", "SLOWLOG LEN"] {
        assert_eq!(client.call(line), server.call(line));
    }
    for line in [
        "HSET user:1 name Bo",
        "DEL user:1",
        "GETEX user:1 EX 1",
        "FLUSHALL",
        "CLIENT PAUSE 1",
        "PUBLISH orders x",
        "SPUBLISH orders x",
        "MONITOR",
        "PSUBSCRIBE *",
        "SLOWLOG GET",
        "CONFIG GET requirepass",
        "ACL LIST",
        "SYNC",
        "EVAL 'return 1' 0",
        "EVAL_RO 'return 1' 0",
        "EVALSHA_RO e0e1f9fabfc9d4800c877a703b823ac0578ff8db 0",
        "FCALL_RO f 0",
        "SUNION a b",
    ] {
        let reply = proxy.call(line);
        assert!(reply.starts_with("-NOPERM respguard["), "{line}: {reply}");
    }
}

#[test]
fn the_deployed_policies_load_and_the_service_lists_each_nodes_port() {
    let load = |folder: &str| {
        let file = Some(format!("deploy/{folder}/respguard.toml").into());
        Source { file, ..Source::default() }.load().unwrap().server
    };
    for server in ["policy", "shared", "cluster"].map(load) {
        assert_eq!(server.undo.unwrap().path.parent().unwrap(), Path::new("/var/lib/respguard"));
    }
    let server = load("cluster");
    let Topology::Cluster(cluster) = &server.endpoints[0].topology else { panic!("no [cluster]") };
    let service = include_str!("../../../deploy/cluster/ports.yaml");
    let listed = service.split(" port: ").skip(1).map(|rest| rest.split(' ').next().unwrap());
    assert!(listed.map(|port| port.parse::<u16>().unwrap()).eq(cluster.ports.clone()));
}

/// The page's code blocks in one language.
fn blocks(language: &str) -> impl Iterator<Item = String> {
    let blocks = INCIDENTS.split("```").filter_map(move |block| block.strip_prefix(language));
    blocks.map(|block| block.trim().lines().map(str::trim).collect::<Vec<_>>().join("\n"))
}

/// Runs a line in a shell in the proxy's folder.
fn run(line: &str, server: &Server, proxy: &Proxy) -> Finished {
    let line = line.replace("127.0.0.1:6379", &server.address());
    let folder = Path::new(env!("CARGO_BIN_EXE_respguard")).parent().unwrap();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &line]).current_dir(proxy.path("")).env_clear().env("PATH", folder);
    Finished::run(&mut shell, "")
}
