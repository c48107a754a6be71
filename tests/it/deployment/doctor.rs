//! `respguard doctor` against servers that refuse things.

use crate::{restore::task::Finished, support::*};

/// Redis 6.2 counts all of CLIENT as dangerous.
const USUAL_USER: &str = "user app on >secret ~* &* +@all -@dangerous +client|info";
const EVERYTHING: &str = "[[ttl]]\nprefix = 'cache:'\nttl = '1h'\n[http]\nlisten = '127.0.0.1:0'\n\
    [undo]\npath = 'undo'\nkeys = 'session:*'\n[rules.blocking-del]\naction = 'rewrite'\n";

#[test]
fn everything_works_for_a_user_with_all_rights_and_nothing_changes() {
    needs_all_rights();
    let server = Server::start(&[]);
    server.call("SET session:1 v");
    let state = || {
        ["rdb_changes_since_last_save", "db0", "number_of_cached_scripts"].map(|it| server.info(it))
    };
    let before = state();
    let report = doctor(&server.address(), EVERYTHING, &[]);
    report.says(0, &["Everything that the configuration uses works."]).omits("reduced");
    assert_eq!([row(&report, "undo"), row(&report, "restore")], ["working"; 2]);
    assert_eq!(row(&report, "lossy-queue"), "off The configuration turns it off.");
    assert_eq!(state(), before);
}

#[test]
fn the_printed_acl_words_make_everything_work() {
    needs_all_rights();
    let server = Server::start(&[USUAL_USER, "user bare on >secret ~* +get +set +evalsha"]);
    let report = doctor(&url("app", &server), "", &[]);
    report.says(1, &["ACL SETUSER app +slowlog|get +info\n"]).omits("secret");
    assert!(row(&report, "slow-command").starts_with("off User app may not run SLOWLOG GET."));
    assert!(row(&report, "unbounded-script").starts_with("reduced"));
    assert!(row(&report, "restore").starts_with("off User app may not run RESTORE."));
    assert_eq!([row(&report, "keys"), row(&report, "lanes")], ["working"; 2]);

    for user in ["app", "bare"] {
        let report = doctor(&url(user, &server), EVERYTHING, &[]);
        let grant = report.stdout.lines().find(|line| line.contains("ACL SETUSER")).unwrap();
        assert_eq!(server.call(grant.trim()), "+OK¶");
        doctor(&url(user, &server), EVERYTHING, &[]).says(0, &[]);
    }
}

#[test]
fn what_the_server_lacks_is_named_without_acl_words() {
    needs_all_rights();
    let primary = format!("replicaof 127.0.0.1 {}", free_port());
    let server = Server::start(&["rename-command DUMP ''", "slowlog-max-len 0", &primary]);
    let report = doctor(&server.address(), EVERYTHING, &[]);
    report.says(1, &[]).omits("Grant").omits("ACL");
    assert!(row(&report, "undo").starts_with("off The server does not offer DUMP."));
    assert!(row(&report, "restore").starts_with("off The server is a replica."));
    assert!(row(&report, "slow-command").starts_with("off The server's slowlog-max-len is 0."));
}

#[test]
fn undo_needs_one_way_to_measure_a_key() {
    needs_all_rights();
    let server = Server::start(&["rename-command MEMORY ''", "user app on >secret ~* +@all -type"]);
    assert!(row(&doctor(&server.address(), EVERYTHING, &[]), "undo").starts_with("reduced"));
    let report = doctor(&url("app", &server), EVERYTHING, &[]);
    assert!(row(report.says(1, &["ACL SETUSER app +type\n"]), "undo").starts_with("off"));
}

#[test]
fn key_patterns_matter_only_to_undo_and_restore() {
    needs_all_rights();
    let server = Server::start(&["user app on >secret ~cache:* +@all"]);
    let report = doctor(&url("app", &server), EVERYTHING, &[]);
    report.says(0, &[]);
    assert!(row(&report, "restore").starts_with("off User app may not write the keys session:*."));
    if server.is_at_least(7, 0) {
        server.call("ACL SETUSER app %W~session:*");
        let report = doctor(&url("app", &server), EVERYTHING, &[]);
        report.says(1, &["ACL SETUSER app ~session:*"]);
        assert!(row(&report, "undo").starts_with("off User app may not read the keys session:*."));
    }
}

#[test]
fn the_proxys_own_login_counts_for_checks_alone() {
    needs_all_rights();
    let server = Server::start(&[&format!("{USUAL_USER} -scan"), "user guard on >own ~* +@all"]);
    let with_password = |password| {
        let variables = [("RESPGUARD_USER", "guard"), ("RESPGUARD_PASSWORD", password)];
        doctor(&url("app", &server), "", &variables)
    };
    let report = with_password("own");
    report.says(1, &["ACL SETUSER app +scan\n"]);
    assert_eq!(row(&report, "slow-command"), "working");
    with_password("guess").says(1, &["WRONGPASS", "+slowlog|get"]).omits("guess");
}

#[test]
fn every_primary_of_a_cluster_is_examined() {
    needs_all_rights();
    let cluster = Cluster::start(2, &["user app on >secret ~* &* +@all"]);
    let (url, config) = (url("app", &cluster.nodes[0]), "[cluster]\n");
    doctor(&url, config, &[]).says(0, &[]);
    doctor(&url, "", &[]).says(1, &["needs [cluster]"]);
    cluster.nodes[1].call("ACL SETUSER app -info");
    cluster.nodes.iter().for_each(|node| _ = node.call("CONFIG SET requirepass admin"));
    let report = doctor(&url, config, &[]);
    report.says(1, &["ACL SETUSER app +info\n"]);
    assert!(row(&report, "node-list").starts_with("reduced The proxy has no login of its own."));
    doctor(&url, config, &[("RESPGUARD_PASSWORD", "admin")]).says(0, &[]);
}

#[test]
fn a_missing_or_wrong_login_is_an_error() {
    let server = Server::start(&["requirepass admin"]);
    doctor(&server.address(), "", &[]).says(1, &["needs a login"]);
    doctor(&url("app", &server), "", &[]).says(1, &["cannot log in"]).omits("secret");
}

fn doctor(url: &str, config: &str, variables: &[(&str, &str)]) -> Finished {
    let mut command = respguard();
    command.args(["doctor", "--upstream", url]).envs(variables.iter().copied());
    Finished::run(&mut command, config)
}

fn url(user: &str, server: &Server) -> String {
    format!("redis://{user}:secret@{}", server.address())
}

/// The first line about a feature, without its name and with single spaces.
fn row(report: &Finished, feature: &str) -> String {
    let mut rows =
        report.stdout.lines().filter_map(|line| line.strip_prefix(&format!("  {feature} ")));
    rows.next().expect(&report.stdout).split_whitespace().collect::<Vec<_>>().join(" ")
}
