//! Changing the configuration while clients stay connected.

use std::{fs, os::unix::fs::symlink};

use rustix::process::Signal;

use crate::support::*;

const ALLOWS_FLUSH: &str = "[rules.flush]\naction = 'off'\n";

fn may_flush(client: &mut Wire) -> bool {
    let reply = client.call("FLUSHALL");
    assert!(reply == "+OK¶" || reply.starts_with("-NOPERM respguard[flush]"), "{reply}");
    reply == "+OK¶"
}

#[test]
fn sighup_applies_to_open_connections() {
    needs_all_rights();
    let (_server, proxy) = start("");
    let mut client = proxy.connect();
    assert!(!may_flush(&mut client));
    proxy.reload(ALLOWS_FLUSH);
    assert!(may_flush(&mut client));
    proxy.reload("mode = 'enforce'\n");
    assert!(!may_flush(&mut client));
}

#[test]
fn a_changed_file_needs_no_signal() {
    needs_all_rights();
    let (_server, proxy) = start("");
    let mut client = proxy.connect();
    assert!(!may_flush(&mut client));
    fs::write(proxy.path("respguard.toml"), ALLOWS_FLUSH).unwrap();
    proxy.logged("reloaded the policy");
    assert!(may_flush(&mut client));
}

/// The kubelet leaves the file's own link alone, and swaps the link to the folder behind it.
#[test]
fn a_configmap_swap_is_noticed() {
    needs_all_rights();
    let (_server, proxy) = start("");
    let point = |link: &str, target: &str| {
        symlink(target, proxy.path("..next")).unwrap();
        fs::rename(proxy.path("..next"), proxy.path(link)).unwrap();
    };
    let publish = |version: &str, config: &str| {
        fs::create_dir(proxy.path(version)).unwrap();
        fs::write(proxy.path(version).join("respguard.toml"), config).unwrap();
        point("..data", version);
    };
    let mut client = proxy.connect();
    publish("..1", ALLOWS_FLUSH);
    point("respguard.toml", "..data/respguard.toml");
    eventually("the first version applies", || may_flush(&mut client));
    publish("..2", "mode = 'enforce'\n");
    eventually("the second version applies", || !may_flush(&mut client));
}

#[test]
fn a_bad_file_keeps_the_old_policy_and_says_why() {
    needs_all_rights();
    let (_server, proxy) = start(ALLOWS_FLUSH);
    let (mut client, file) = (proxy.connect(), proxy.path("respguard.toml"));
    for (text, reason) in [
        (Some("[rules.flsh]\naction = 'block'\n"), "flsh"),
        (Some("[rules.flush]\naction = 'blo"), "respguard.toml:2"),
        (Some(""), "the configuration file is empty"),
        (None, "cannot read respguard.toml"),
    ] {
        text.map_or_else(|| fs::remove_file(&file), |text| fs::write(&file, text)).unwrap();
        proxy.signal(Signal::HUP);
        assert!(proxy.logged(reason).contains("keeping the old policy"));
        assert!(may_flush(&mut client));
    }
    proxy.reload("mode = 'enforce'\n");
    assert!(!may_flush(&mut client));
}

#[test]
fn a_half_written_file_is_not_adopted_even_if_it_parses() {
    let (_server, proxy) = start("[[ttl]]\nprefix = 'cache:'\nttl = '5m'\ndb = 10\n");
    fs::write(proxy.path("respguard.toml"), "[[ttl]]\nprefix = 'cache:'\nttl = '5m'\ndb = 1")
        .unwrap();
    assert!(proxy.logged("keeping the old policy").contains("cut off in the middle of a line"));
    let replies = proxy.connect().pipeline(&["SELECT 1", "SET cache:a 1", "TTL cache:a"]);
    assert_eq!(replies[2], ":-1¶");
}

#[test]
fn settings_that_need_a_restart_say_so_and_the_rest_applies() {
    needs_all_rights();
    let (_server, proxy) = start("");
    proxy.reload(&format!("protected_mode = false\n[limits]\nclients = 1\n{ALLOWS_FLUSH}"));
    proxy.logged("these settings change only with a restart: protected_mode, [limits]");
    assert!([proxy.connect(), proxy.connect()].iter_mut().all(may_flush));
}

#[test]
fn a_reload_leaves_a_transaction_and_a_subscription_whole() {
    let (server, proxy) = start("");
    let (mut writer, mut subscriber) = (proxy.connect(), proxy.connect());
    writer.pipeline(&["MULTI", "INCR n"]);
    subscriber.call("SUBSCRIBE news");
    proxy.reload("[[ttl]]\nprefix = 'cache:'\nttl = '5m'\n");
    assert_eq!(writer.pipeline(&["INCR cache:n", "EXEC"]), ["+QUEUED¶", "*2¶:1¶:1¶"]);
    eventually("the counter has a TTL", || server.connect().integer("TTL cache:n") > 0);
    server.call("PUBLISH news hello");
    assert!(subscriber.reply().ends_with("hello¶"));
}
