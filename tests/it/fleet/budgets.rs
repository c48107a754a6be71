//! Limits that hold for all proxies together.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use rustix::process::Signal;

use super::*;

const MASS_DELETE: &str = "[rules.mass-delete]\naction = 'block'\nmax_keys = '2000/h'";

fn rate(action: &str) -> String {
    format!(
        "[[rule]]\nid = 'slower'\naction = '{action}'\ncommand = 'INCR'\nrate = '600/24h'\n\
         per = 'user'\nmessage = 'Count less.'"
    )
}

/// Tries to delete this many keys, 20 at a time, that all exist. Returns how many it deleted.
fn delete(fleet: &Fleet, proxy: usize, keys: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let first = NEXT.fetch_add(keys, Relaxed);
    let names = Vec::from_iter((first..first + keys).map(|n| format!("session:{n}")));
    assert_eq!(fleet.server.call(&format!("MSET {} x", names.join(" x "))), "+OK¶");
    let deletes = Vec::from_iter(names.chunks(20).map(|names| format!("DEL {}", names.join(" "))));
    let replies = connect_as("shop", &fleet.proxies[proxy]).pipeline(&deletes);
    replies.iter().filter(|reply| *reply == ":20¶").count() * 20
}

fn delete_everywhere(fleet: &Fleet, keys: usize) -> usize {
    thread::scope(|scope| {
        let threads = [0, 1, 2].map(|proxy| scope.spawn(move || delete(fleet, proxy, keys)));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Keeps trying until `goal` have passed, and returns how many did.
#[track_caller]
fn persist(goal: usize, mut attempt: impl FnMut() -> usize) -> usize {
    let mut passed = 0;
    eventually("most of the budget is used", || {
        passed += attempt();
        passed >= goal
    });
    passed
}

/// Waits for several rounds of each proxy, by the reports that they write.
fn let_shares_settle(fleet: &Fleet) {
    let goal = fleet.store.calls("set") + 6;
    counts_up_to(goal, "the proxies report", || fleet.store.calls("set"));
}

#[test]
fn bursts_on_all_proxies_at_once_stay_within_mass_deletes_limit() {
    let fleet = Fleet::start(MASS_DELETE);
    let mut deleted = persist(1800, || delete_everywhere(&fleet, 2000));
    let_shares_settle(&fleet);
    deleted += delete_everywhere(&fleet, 2000);
    assert!(deleted <= 2200, "{deleted}");
    assert!(fleet.proxies[0].finding("mass-delete").contains("the limit is 2000 in the fleet"));
}

#[test]
fn one_proxy_can_use_most_of_a_budget_and_a_restart_does_not_renew_it() {
    let mut fleet = Fleet::start(MASS_DELETE);
    let mut deleted = persist(1800, || delete(&fleet, 0, 200));
    for (proxy, signal) in [(0, Signal::KILL), (1, Signal::TERM)] {
        let_shares_settle(&fleet);
        deleted += delete_everywhere(&fleet, 1000);
        let_shares_settle(&fleet);
        fleet.proxies[proxy].stop(signal);
        fleet.proxies[proxy] = fleet.new_proxy();
        fleet.wait_until_joined();
    }
    deleted += delete_everywhere(&fleet, 1000);
    assert!(deleted <= 2400, "{deleted}");
}

#[test]
fn a_rate_holds_for_the_fleet() {
    let fleet = Fleet::start(&rate("block"));
    let count = |proxy: &Proxy| {
        let replies = proxy.connect().pipeline(&["INCR n"; 300]);
        replies.iter().filter(|reply| reply.starts_with(':')).count()
    };
    persist(520, || count(&fleet.proxies[1]));
    let_shares_settle(&fleet);
    fleet.proxies.iter().for_each(|proxy| _ = count(proxy));
    let total = fleet.server.connect().integer("INCRBY n 0");
    assert!((520..=660).contains(&total), "{total}");
}

#[test]
fn a_command_waits_where_the_fleet_has_used_the_rate() {
    let fleet = Fleet::start(&rate("delay"));
    let mut clients = Vec::from_iter(fleet.proxies.iter().map(Proxy::connect));
    clients.iter_mut().for_each(|client| _ = client.send(&["INCR n"; 600]));
    fleet.wait_for_count("slower", 3);
    let passed = || fleet.server.connect().integer("INCRBY n 0");
    eventually("some commands have passed", || passed() >= 200);
    assert!(passed() <= 660, "{}", passed());
}

#[test]
fn a_delay_begins_when_the_fleet_has_used_the_rate() {
    // In observe mode the commands that would wait for hours are counted and pass.
    let fleet = Fleet::start(&format!("mode = 'observe'\n{}", rate("delay")));
    for _ in 0..2 {
        fleet.proxies.iter().for_each(|proxy| _ = proxy.connect().pipeline(&["INCR n"; 300]));
        let_shares_settle(&fleet);
    }
    let undelayed = || 1800 - count(&fleet.proxies[0], "slower");
    eventually("the excess is counted", || undelayed() <= 660);
    assert!(undelayed() >= 480, "{}", undelayed());
}

#[test]
fn proxies_keep_their_shares_while_the_store_is_frozen_and_when_it_returns_empty() {
    let mut fleet = Fleet::start(MASS_DELETE);
    let mut deleted = delete(&fleet, 0, 400);
    let_shares_settle(&fleet);
    fleet.store.signal(Signal::STOP);
    fleet.wait_for_error("no answer");
    deleted += delete(&fleet, 0, 800);
    assert_eq!(deleted, 1200, "more than an equal share");

    fleet.store.stop(Signal::KILL);
    fleet.store = Server::start_on(fleet.store.port, &[]);
    eventually("all are back", || {
        deleted += delete(&fleet, 1, 200) + delete(&fleet, 2, 200);
        fleet.proxies.iter().all(|proxy| status(proxy)["error"].is_null())
    });
    let_shares_settle(&fleet);
    deleted += delete_everywhere(&fleet, 2000);
    assert!((1800..=2200).contains(&deleted), "{deleted}");
}

#[test]
fn a_deletion_that_is_spread_over_the_proxies_is_reported() {
    let fleet = Fleet::start("[rules.mass-delete]\nmax_keys = '2000/h'");
    let keys = Vec::from_iter((0..4500).map(|n| format!("session:{n}")));
    fleet.server.call(&format!("MSET {} x", keys.join(" x ")));
    for (proxy, keys) in fleet.proxies.iter().zip(keys.chunks(1500)) {
        assert_eq!(connect_as("shop", proxy).integer(&format!("DEL {}", keys.join(" "))), 1500);
    }
    fleet.everywhere("the deletion is reported", |proxy| {
        let details = findings(proxy, "mass-delete").into_iter().map(|it| it["detail"].to_string());
        details.into_iter().any(|detail| detail.contains("deleted 4500 keys through the fleet"))
    });
}

#[test]
fn without_a_store_a_refusal_says_that_the_limit_is_this_proxys() {
    let (_server, proxy) = start("[rules.mass-delete]\naction = 'block'\nmax_keys = '1/h'");
    assert!(proxy.call("DEL a b").contains("the limit is 1 on this proxy."));
}
