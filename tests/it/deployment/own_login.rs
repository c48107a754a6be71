//! Checks that the app's user may not run: with the proxy's own login, and without.

use crate::support::*;

const USUAL_USER: &str = "user app on >secret ~* &* +@all -@dangerous";
/// Any script is slow enough.
const SLOW: &str = "[rules.slow-command]\nmax_time = '1ms'\n";
const LOG_ALL: &str = "slowlog-log-slower-than 500";
const SLOW_SCRIPT: &str = "EVAL 'local sum = 0 for i = 1, 1000000 do sum = sum + i end' 0";
const EVICTION: &str = "[rules.eviction-policy]\nmin_commands = 1\n";

#[test]
fn the_own_login_runs_the_checks_and_lends_no_rights() {
    needs_all_rights();
    let server = Server::start(&[USUAL_USER, LOG_ALL, "maxmemory 1gb"]);
    let mut admin = server.connect();
    admin.call("ACL SETUSER guard on >own-word +slowlog|get +info");
    admin.call("CONFIG SET requirepass admin");
    let proxy = with_login(&server, &format!("{SLOW}{EVICTION}"), "own-word");
    let mut app = log_in(&proxy);
    app.call(SLOW_SCRIPT);
    assert!(proxy.finding("slow-command").contains("held the server for"));
    eventually("the eviction policy is checked", || {
        app.pipeline(&["SET page v EX 60"; 50]);
        proxy.log().contains("\"eviction-policy\"")
    });
    assert_eq!(admin.call("ACL LOG"), "*0¶");

    assert!(app.call("SLOWLOG GET").starts_with("-NOPERM"));
    assert!(proxy.call("INFO").starts_with("-NOAUTH"));
    assert!(!proxy.log().contains("own-word") && !proxy.log().contains("is off"));
}

#[test]
fn a_wrong_own_login_is_logged_and_turns_no_rule_off() {
    needs_all_rights();
    let server = Server::start(&["user app on >secret ~* +@all", LOG_ALL]);
    let proxy = with_login(&server, SLOW, "guess");
    log_in(&proxy).call(SLOW_SCRIPT);
    proxy.finding("slow-command");
    assert!(proxy.logged("own login failed").contains("WRONGPASS"));
    assert!(!proxy.log().contains("guess"));
}

#[test]
fn a_cluster_is_listed_and_each_node_checked_with_the_own_login() {
    needs_all_rights();
    let users = [USUAL_USER, "user guard on >own-word +slowlog|get +cluster|nodes"];
    let cluster = Cluster::start(2, &[users[0], users[1], LOG_ALL]);
    cluster.nodes.iter().for_each(|node| _ = node.call("CONFIG SET requirepass admin"));
    let config = format!("{SLOW}[cluster]\nports = '{}'", free_ports(16));
    let proxy = with_login(&cluster.nodes[0], &config, "own-word");
    let line = proxy.logged(&format!("leads to node {}", cluster.nodes[1].address()));
    let port = line.split("port ").nth(1).unwrap().split(' ').next().unwrap();
    Wire::connect(&format!("127.0.0.1:{port}")).pipeline(&["AUTH app secret", SLOW_SCRIPT]);
    proxy.finding("slow-command");
}

#[test]
fn the_login_goes_only_to_its_own_endpoint() {
    needs_all_rights();
    let [first, second] = [(); 2].map(|()| Server::start(&[LOG_ALL]));
    let listen = format!("127.0.0.1:{}", free_port());
    let upstream = second.address();
    let config =
        format!("{SLOW}[[endpoint]]\nname = 'b'\nlisten = '{listen}'\nupstream = '{upstream}'\n");
    let proxy = with_login(&first, &format!("listen = '127.0.0.1:0'\n{config}"), "own-word");
    Wire::connect(&listen).call(SLOW_SCRIPT);
    proxy.finding("slow-command");
    assert_eq!(second.call("ACL LOG"), "*0¶");
}

#[test]
fn a_rule_that_is_refused_its_check_says_so_once() {
    let server = Server::start(&[USUAL_USER, LOG_ALL]);
    let proxy = Proxy::start(&server, SLOW, &["--http", "127.0.0.1:0"]);
    log_in(&proxy).pipeline(&[SLOW_SCRIPT; 3]);
    let line = proxy.logged("slow-command is off");
    assert!(line.contains("User app may not run SLOWLOG GET") && line.contains("+slowlog|get"));
    assert_eq!(proxy.log().matches("slow-command is off").count(), 1);
    let series = r#"respguard_impaired{feature="slow-command",state="off"}"#;
    assert_eq!(proxy.metric(series), 1.0);
    let page = proxy.get("/");
    assert!(page.contains("Checks refused") && page.contains("slow-command is off"));
    assert!(proxy.get("/api/status").contains("\"+slowlog|get\""));

    proxy.reload("[rules.slow-command]\naction = 'off'");
    assert!(proxy.metric(series).is_nan());
    server.call("ACL SETUSER app +slowlog|get");
    proxy.reload("[rules.slow-command]\nmax_time = '2ms'");
    assert_eq!(proxy.metric(series), 1.0);
    log_in(&proxy).call(SLOW_SCRIPT);
    eventually("a success clears it", || proxy.metric(series).is_nan());
}

#[test]
fn functions_are_read_with_the_own_login() {
    let server = Server::start(&[]);
    if !server.is_at_least(7, 0) {
        return;
    }
    server.call("ACL SETUSER app on >secret ~* +fcall");
    server.call("ACL SETUSER guard on >own-word +function|list");
    let library = r##""#!lua name=lib\nredis.register_function('wipe', function() return redis.call('FLUSHALL') end)""##;
    assert_eq!(server.call(&format!("FUNCTION LOAD {library}")), "$3¶lib¶");

    let proxy = with_login(&server, "", "own-word");
    let mut clients = [(); 8].map(|()| log_in(&proxy));
    clients.iter_mut().for_each(|client| _ = client.send(&["FCALL wipe 0"]));
    for client in &mut clients {
        assert!(client.reply().starts_with("-NOPERM respguard[flush]"));
    }
    assert!(!proxy.log().contains("function-checks"));

    let proxy = with_login(&server, "", "guess");
    let replies = log_in(&proxy).pipeline(&["FCALL wipe 0"; 5]);
    assert!(replies.iter().all(|reply| reply.starts_with('-') && !reply.contains("respguard")));
    proxy.logged("User guard may not run FUNCTION LIST, so function-checks is reduced.");
    let proxy = Proxy::start(&server, "", &[]);
    log_in(&proxy).call("FCALL wipe 0");
    proxy.logged("User app may not run FUNCTION LIST, so function-checks is reduced.");
}

#[test]
fn a_refused_command_of_the_cores_is_shown_until_it_succeeds() {
    let (server, proxy) = start_with_http("[[ttl]]\nprefix = 'cache:'\nttl = '1h'");
    server.call("ACL SETUSER app on >secret ~* +@all -pexpire -eval");
    let (mut app, series) =
        (log_in(&proxy), r#"respguard_impaired{feature="missing-ttl",state="reduced"}"#);
    app.call("HSET cache:1 f v");
    proxy.logged("so missing-ttl is reduced");
    assert_eq!(proxy.metric(series), 1.0);
    server.call("ACL SETUSER app +@all");
    app.call("HSET cache:2 f v");
    eventually("the notice is gone", || proxy.metric(series).is_nan());
}

fn with_login(server: &Server, config: &str, password: &str) -> Proxy {
    let mut command = respguard();
    command.env("RESPGUARD_USER", "guard").env("RESPGUARD_PASSWORD", password);
    Proxy::launch_with(command, config, &["--upstream", &server.address()])
}

fn log_in(proxy: &Proxy) -> Wire {
    let mut client = proxy.connect();
    assert_eq!(client.call("AUTH app secret"), "+OK¶");
    client
}
