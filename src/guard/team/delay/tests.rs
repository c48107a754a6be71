use std::time::Duration;

use super::*;
use crate::command::CommandBuf;
use crate::guard::{Action, Glob, Matcher, Mode, Rate, RateScope, testing::Harness};

const CLOSED: ConnectionEvent = ConnectionEvent::Closed { commands: 1, was_established: true };

/// This many commands or bytes a second, for the keys under `slow:`.
fn limited(count: u32, unit: RateUnit) -> Harness {
    let rate = Rate::new(count, Duration::from_secs(1));
    let limit = Some(RateLimit { rate, unit, per: RateScope::All });
    let matcher = Matcher { keys: vec![Glob::new("slow:*")], ..Matcher::default() };
    let rule = TeamRule { matcher, limit, ..TeamRule::default() };
    Harness::with(vec![rule.activate("ours", Action::Delay)])
}

/// How many milliseconds the command has to wait.
fn wait(harness: &mut Harness, line: &str) -> u128 {
    let plan = harness.send(line);
    assert!(plan.refusal.is_none());
    plan.delay_until.map_or(0, |until| (until - harness.now).as_millis())
}

fn wait_of(harness: &mut Harness, client: u64, line: &str) -> u128 {
    harness.client.id = client;
    wait(harness, line)
}

#[test]
fn after_a_burst_the_clients_take_turns() {
    let mut harness = limited(2, RateUnit::Commands);
    let waits = [1, 1, 1, 2, 3].map(|client| wait_of(&mut harness, client, "GET slow:1"));
    assert_eq!(waits, [0, 0, 500, 1000, 1500]);
    assert_eq!(wait(&mut harness, "GET other"), 0);
    harness.now += Duration::from_millis(500);
    assert_eq!(wait_of(&mut harness, 1, "GET slow:1"), 1500);
    let finding = "ours delay: GET waits its turn under the rate of 2 in 1s for all clients together on this proxy";
    assert_eq!(harness.found.findings, [finding; 4]);
}

#[test]
fn a_client_that_leaves_gives_its_turn_back_unless_it_was_used() {
    let mut harness = limited(1, RateUnit::Commands);
    for client in 0..100 {
        assert_eq!(wait_of(&mut harness, client, "GET slow:1"), u128::from(client > 0) * 1000);
        harness.connection(client, CLOSED);
    }
}

#[test]
fn a_transaction_waits_before_it_starts_for_the_one_before() {
    for (start, watches) in [("MULTI", false), ("WATCH other", true)] {
        let mut harness = limited(1, RateUnit::Commands);
        for expected in [0, 2000, 3000] {
            (harness.client.in_transaction, harness.client.watching) = (false, false);
            assert_eq!(wait(&mut harness, start), expected, "{start}");
            harness.now += Duration::from_millis(expected as u64);
            (harness.client.in_transaction, harness.client.watching) = (!watches, watches);
            let lines = ["GET slow:1", "GET slow:2", "GET slow:3", "MULTI", "EXEC"];
            assert_eq!(lines.map(|line| wait(&mut harness, line)), [0; 5]);
        }
    }
}

#[test]
fn a_new_connection_for_each_transaction_does_not_escape() {
    let mut harness = limited(1, RateUnit::Commands);
    assert_eq!([1, 2].map(|client| wait_of(&mut harness, client, "WATCH slow:1")), [0, 1000]);
    harness.client.in_transaction = true;
    assert_eq!(
        [3, 3, 4].map(|client| wait_of(&mut harness, client, "GET slow:1")),
        [2000, 0, 4000]
    );
}

#[test]
fn replies_count_and_a_pipeline_pays_for_them_in_advance() {
    // The request has 25 bytes, and the reply 975.
    let (line, reply) = ("GET slow:1", format!("$967¶{}¶", "x".repeat(967)));
    let mut harness = limited(1000, RateUnit::Bytes);
    assert_eq!(harness.exchange(line, &reply).delay_until, None);
    harness.exchange(line, &reply);
    assert_eq!([line; 2].map(|line| wait(&mut harness, line)), [2000, 3000]);
    harness.connection(1, CLOSED);
    assert_eq!(wait(&mut harness, line), 3000);
}

#[test]
fn a_smaller_reply_than_expected_costs_its_own_size() {
    let mut harness = limited(1000, RateUnit::Bytes);
    harness.exchange("GET slow:1", &format!("$967¶{}¶", "x".repeat(967)));
    harness.exchange("GET slow:1", "$-1¶");
    let expected_reply = (975 * 3 + 5) / 4;
    assert_eq!(wait(&mut harness, "GET slow:1"), 25 + 5 + 25 + expected_reply);
}

#[test]
fn an_observed_client_is_reported_and_runs_up_no_debt() {
    let mut harness = limited(1, RateUnit::Commands);
    harness.client.mode = Some(Mode::Observe);
    assert_eq!([(); 50].map(|()| wait(&mut harness, "GET slow:1")), [0; 50]);
    assert_eq!(harness.found.findings.len(), 49);
    harness.client.mode = None;
    assert_eq!(wait(&mut harness, "GET slow:1"), 1000);
}

#[test]
fn the_commands_of_other_clients_are_not_judged_at_all() {
    let rate = Rate::new(1, Duration::from_secs(1));
    let limit = Some(RateLimit { rate, unit: RateUnit::Bytes, per: RateScope::All });
    let matcher = Matcher { users: vec!["search".into()], ..Matcher::default() };
    let rule = TeamRule { matcher, limit, ..TeamRule::default() };
    let Harness { policy, mut client, .. } =
        Harness::with(vec![rule.activate("ours", Action::Delay)]);
    for (user, is_judged) in [("shop", false), ("search", true)] {
        (client.user, client.revision) = (Some(user.into()), client.revision + 1);
        policy.identify(&mut client);
        for line in ["GET k", "MULTI"] {
            assert_eq!(policy.concerns(&client, &CommandBuf::from_line(line).command()), is_judged);
        }
    }
}
