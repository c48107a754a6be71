//! The process in its surroundings: its log's reader, signals, limits and readiness.

// Only Linux has several loopback addresses by default.
#[cfg(target_os = "linux")]
mod cluster;
mod doctor;
mod examples;
mod own_login;

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn traffic_goes_on_while_nobody_reads_the_log() {
    let server = Server::start(&[]);
    // Each rule logs one finding, and together they overfill the pipe and the queue.
    let rule =
        |n| format!("[[rule]]\nid = 'r{n}'\naction = 'warn'\nkey = 'k{n}'\nmessage = 'No.'\n");
    let config: String = (0..1500).map(rule).collect();
    let (address, http) = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}")).into();
    let args = ["--upstream", &server.address(), "--listen", &address, "--http", &http];
    let (mut proxy, _unread) = with_unread_output("2", &config, &args);
    eventually("the proxy listens", || Wire::try_connect(&address).is_ok());
    let lines: Vec<_> = (0..1500).map(|n| format!("GET k{n}")).collect();
    assert!(Wire::connect(&address).pipeline(&lines).iter().all(|reply| reply == "$-1¶"));

    let request = format!("GET /metrics HTTP/1.0\r\nHost: {http}\r\n\r\n");
    let metrics = Wire::connect(&http).write(request.as_bytes()).rest();
    let dropped = metrics.lines().find(|line| line.contains("log_lines") && !line.starts_with('#'));
    assert!(!dropped.unwrap().ends_with(" 0"), "{dropped:?}");
    assert!(proxy.stop(Signal::TERM).success());
}

#[test]
fn a_second_signal_ends_a_proxy_whose_audit_log_is_stalled() {
    let server = Server::start(&[]);
    let address = format!("127.0.0.1:{}", free_port());
    let args = ["--upstream", &server.address(), "--listen", &address, "--audit", "-"];
    let (mut proxy, _unread) = with_unread_output("1", "", &args);
    proxy.logged("listening on");
    let mut client = Wire::connect(&address);
    client.pipeline(&["INCR n"; 3000]);
    proxy.signal(Signal::TERM);
    proxy.logged("draining");
    assert!(proxy.stop(Signal::TERM).code().is_some());
}

#[test]
fn a_limit_on_file_size_is_handled_as_a_full_disk() {
    let server = Server::start(&[]);
    let config = "[audit]\npath = 'audit.jsonl'\nrequired = true\n";
    let proxy =
        Proxy::launch_with(after("ulimit -f 64"), config, &["--upstream", &server.address()]);
    let mut client = proxy.connect();
    eventually("commands are refused", || {
        client.pipeline(&["INCR n"; 100]).iter().any(|reply| reply.contains("respguard[audit]"))
    });
}

#[test]
fn a_busy_server_with_a_password_is_not_ready() {
    let server = Server::start(&["requirepass pw", "lua-time-limit 10"]);
    let proxy = Proxy::start(&server, "", &["--http", "127.0.0.1:0"]);
    let is_ready = || proxy.get("/readyz").ends_with("ready\n");
    let (mut client, mut admin, mut spinner) =
        (proxy.connect(), server.connect(), server.connect());
    for connection in [&mut client, &mut admin, &mut spinner] {
        connection.call("AUTH pw");
    }
    eventually("it is ready", is_ready);
    spinner.send(&["EVAL 'while true do end' 0"]);
    eventually("it is not ready", || client.call("GET k").starts_with("-BUSY") && !is_ready());
    admin.call("SCRIPT KILL");
    eventually("it is ready again", is_ready);
}

#[test]
fn under_the_systemd_unit_the_socket_is_open_and_the_audit_log_private() {
    let unit = include_str!("../../deploy/respguard.service");
    let mask = unit.lines().find_map(|line| line.strip_prefix("UMask=")).unwrap();
    let server = Server::start(&[]);
    let args =
        ["--upstream", &server.address(), "--listen", "unix://guard.sock", "--audit", "audit"];
    let proxy = Proxy::launch_with(after(&format!("umask {mask}")), "", &args);
    let mode = |name| fs::metadata(proxy.path(name)).unwrap().permissions().mode() & 0o666;
    assert_eq!((mode("guard.sock"), mode("audit")), (0o666, 0o600));
}

#[test]
fn the_undo_stores_size_is_published() {
    let (_server, proxy) = start_with_http("[undo]\npath = 'undo'\nkeys = '*'\nmax_size = '1mb'\n");
    proxy.connect().pipeline(&["SET k v", "DEL k"]);
    eventually("the copy is counted", || proxy.metric("respguard_undo_bytes") > 0.0);
    assert_eq!(proxy.metric("respguard_undo_max_bytes"), 1_048_576.0);
}

/// The binary, run by a shell after `setup`.
fn after(setup: &str) -> Command {
    let (binary, mut shell) = (respguard(), Command::new("sh"));
    shell.args(["-c", &format!("{setup} && exec \"$0\" \"$@\"")]).arg(binary.get_program());
    for (name, _) in binary.get_envs().filter(|(_, value)| value.is_none()) {
        shell.env_remove(name);
    }
    shell
}

/// Starts a proxy whose output `descriptor` is a pipe, of which only the first line is read.
fn with_unread_output(descriptor: &str, config: &str, args: &[&str]) -> (Process, impl BufRead) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("respguard.toml"), config).unwrap();
    assert!(Command::new("mkfifo").arg(folder.path().join("pipe")).status().unwrap().success());
    let mut command = after(&format!("exec {descriptor}>pipe"));
    let proxy = Process::spawn(command.args(["--config", "respguard.toml"]).args(args), folder);
    let mut pipe = BufReader::new(fs::File::open(proxy.path("pipe")).unwrap());
    pipe.read_line(&mut String::new()).unwrap();
    (proxy, pipe)
}
