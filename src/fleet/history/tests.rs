//! Histories that exchange their records through a hash in memory.

use super::*;

type Hash = BTreeMap<String, String>;

struct Proxy {
    history: History,
    count: u64,
}

impl Proxy {
    fn new() -> Self {
        Self { history: History::new(random_id()), count: 0 }
    }

    fn own(&self) -> Vec<Finding> {
        (self.count > 0).then(|| finding("flush", "k", self.count, 0)).into_iter().collect()
    }

    fn total(&self) -> u64 {
        self.history.sum(self.own(), time(0)).iter().map(|finding| finding.count).sum()
    }

    /// The steps of a real exchange. With `can_write` off, they end at the first write.
    fn exchange(&mut self, hash: &mut Hash, running: &[String], hour: u64, can_write: bool) {
        let listing = Listing::new(&hash.keys().cloned().collect::<Vec<_>>());
        for field in self.history.unread(&listing) {
            self.history.add(serde_json::from_str(&hash[&field]).unwrap());
        }
        let now = Duration::from_hours(hour);
        self.history.set_own(self.own(), now);
        self.history.outdated(&listing).iter().for_each(|field| _ = hash.remove(field));
        let past = self.history.next_past(running, now, time(hour)).map(Arc::new);
        for record in self.history.unwritten(&listing).iter().chain(&past).filter(|_| can_write) {
            hash.entry(record.field()).or_insert(serde_json::to_string(record).unwrap());
        }
    }
}

fn time(hour: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_hours(hour)
}

fn finding(rule: &str, shape: &str, count: u64, hour: u64) -> Finding {
    let time = humantime::format_rfc3339(time(hour)).to_string();
    serde_json::from_value(serde_json::json!({
        "rule": rule, "action": "warn", "enforced": true, "command": "GET", "shape": shape,
        "sender": {}, "count": count, "first": time, "last": time,
        "detail": "", "example": "", "harm": "", "fix": "",
    }))
    .unwrap()
}

#[test]
fn counts_stay_exact_and_the_store_small_over_many_restarts() {
    let (mut hash, mut survivor) = (Hash::new(), Proxy::new());
    for run in 1..=100 {
        let mut proxy = Proxy { count: 3, ..Proxy::new() };
        let running = [survivor.history.replica.clone(), proxy.history.replica.clone()];
        survivor.count += 1;
        if run % 30 == 0 {
            hash.clear();
        }
        for _ in 0..2 {
            survivor.exchange(&mut hash, &running, 0, true);
            proxy.exchange(&mut hash, &running, 0, true);
        }
        assert_eq!([proxy.total(), survivor.total()], [run * 4; 2]);
        assert!(hash.len() <= MAX_ENDED + 6, "{:?}", hash.keys());
    }
}

#[test]
fn a_proxy_that_was_taken_for_ended_is_not_counted_twice() {
    for last_write_arrives in [true, false] {
        let (mut hash, mut other) = (Hash::new(), Proxy::new());
        let mut cut_off = Proxy { count: 5, ..Proxy::new() };
        cut_off.exchange(&mut hash, &[], 0, true);
        cut_off.count = 7;
        cut_off.exchange(&mut hash, &[], 0, last_write_arrives);
        (0..3).for_each(|_| other.exchange(&mut hash, &[], 2, true));
        assert_eq!(hash.keys().collect::<Vec<_>>(), ["past:1"]);

        cut_off.count = 10;
        cut_off.exchange(&mut hash, &[], 2, true);
        other.exchange(&mut hash, &[], 2, true);
        assert_eq!([cut_off.total(), other.total()], [10, 10]);
    }
}

#[test]
fn a_finding_keeps_its_count_while_it_recurs_and_goes_after_a_week_unseen() {
    let (mut hash, mut ended, mut proxy) = (Hash::new(), History::new("a".into()), Proxy::new());
    ended
        .set_own(vec![finding("flush", "rare", 1, 0), finding("flush", "k", 5, 0)], Duration::ZERO);
    let recurrence = Record { findings: vec![finding("flush", "k", 1, 100)], ..Record::default() };
    proxy.history.add(recurrence);
    for record in ended.records.values() {
        hash.insert(record.field(), serde_json::to_string(record).unwrap());
    }
    for (hour, counts) in [(167, &[6, 1][..]), (169, &[6]), (300, &[])] {
        (0..3).for_each(|_| proxy.exchange(&mut hash, &[], hour, true));
        let findings = proxy.history.sum(Vec::new(), time(hour));
        assert_eq!(findings.iter().map(|it| it.count).collect::<Vec<_>>(), counts, "{hour}");
        assert_eq!(hash.values().any(|json| json.contains("rare")), hour < 168);
    }
}

#[test]
fn a_full_record_keeps_every_count_and_the_findings_of_quiet_rules() {
    let flood = (0..3000).map(|n| finding("big-value", &format!("shape{n}"), 2, 5));
    let kept = bounded(flood.chain([finding("flush", "k", 1, 0)]).collect());
    assert_eq!(kept.len(), MAX_FINDINGS + 1);
    assert_eq!(kept.iter().map(|finding| finding.count).sum::<u64>(), 6001);
    assert!(kept.contains(&finding("flush", "k", 1, 0)));
}
