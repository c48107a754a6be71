//! What a client says about each topic. A phrase leaves the connection ready for any other.

use std::time::Duration;

use super::{Author, Step, Topic};
use crate::{
    model::{APP_TTL, Product, scripts},
    scenario::{Profile, pick},
};

impl Author<'_> {
    pub(super) fn phrase(&mut self, topic: Topic) {
        let (owner, key, value) = (self.owner, self.key(), self.value());
        let long_ttl = APP_TTL.as_millis() as usize + value;
        match (topic, self.rng.u8(..4)) {
            (Topic::Deletes, 0) => say!(self, "DEL {key}"),
            (Topic::Deletes, 1) => say!(self, "GETDEL {key}"),
            (Topic::Deletes, _) => say!(self, "RENAME {key} {}", self.key()),
            (Topic::Expiry, 0) => say!(self, "SET {key} {value} PX {long_ttl}"),
            (Topic::Expiry, 1) => {
                say!(self, "SET cache:brief:{owner} {value} PX 20");
                self.steps.push_back(Step::Outlive(Duration::from_millis(30)));
                say!(self, "GET cache:brief:{owner}");
            }
            (Topic::Expiry, _) => {
                say!(self, "INCRBY {key} {value}");
                self.maybe_await();
                say!(self, "PEXPIRE {key} {long_ttl}");
            }
            (Topic::Lists, 0) => say!(self, "LPOP cache:list:{owner}"),
            (Topic::Lists, 1) if self.rng.bool() => say!(self, "PFCOUNT plain:none:{owner}"),
            (Topic::Lists, 1) => say!(self, "LRANGE cache:list:{owner} 0 -1"),
            (Topic::Lists, _) => say!(self, "RPUSH cache:list:{owner} {value}"),
            (Topic::LargeValues, _) => self.large_values(),
            (Topic::Transactions | Topic::Watch, _) => self.transaction(topic == Topic::Watch),
            (Topic::Blocking, _) => {
                self.steps.push_back(Step::Produce(format!("RPUSH jobs:{owner}.{value} {value}")));
                say!(self, "BLPOP jobs:{owner}.{value} 0");
                self.steps.push_back(Step::Await);
            }
            (Topic::PubSub, _) => {
                say!(self, "SUBSCRIBE news:{owner}");
                let publish = Step::Outside(format!("PUBLISH news:{owner} {value}"));
                let stay = Duration::from_millis(pick(self.rng, &[0, 0, 0, 0, 0, 4000]));
                self.steps.extend([Step::Await, Step::Sleep(stay), publish, Step::Await]);
                self.any_plain();
                say!(self, "PING");
                self.maybe_await();
                say!(self, "UNSUBSCRIBE");
            }
            (Topic::Scripts, 0) => say!(self, "EVAL {} 0 encode {value}", scripts::RAISE),
            (Topic::Scripts, 1) => say!(self, "EVAL {} 1 {key} {value}", scripts::COUNT),
            (Topic::Scripts, 2) => {
                say!(self, "SCRIPT LOAD {}", scripts::PURGE);
                self.steps.push_back(Step::Await);
            }
            (Topic::Scripts, _) => say!(self, "EVALSHA {} 0 *", scripts::sha(scripts::PURGE)),
            (Topic::Keys, _) => say!(self, "KEYS *:{owner}"),
            (Topic::Wait, choice) => {
                if choice > 0 {
                    self.plain(true);
                    self.maybe_await();
                }
                say!(self, "WAIT 1 50");
                self.steps.push_back(Step::Await);
            }
            (Topic::Refusals, _) => self.refused(),
            (Topic::Logins, _) => self.change_login(),
            (Topic::Labels, 0) => say!(self, "CLIENT SETNAME name-{value}"),
            (Topic::Labels, 1) => say!(self, "CLIENT SETINFO lib-name library-{value}"),
            (Topic::Labels, 2) => say!(self, "CLIENT GETNAME"),
            (Topic::Labels | Topic::Ids, 3) => say!(self, "CLIENT INFO"),
            (Topic::Ids, 0) => say!(self, "CLIENT ID"),
            (Topic::Labels | Topic::Ids, _) => say!(self, "HELLO"),
            (Topic::Module, 0) => say!(self, "MODULE.KEEP plain:{owner}.{value}"),
            (Topic::Module, _) => say!(self, "MODULE.RECALL plain:{owner}"),
            (Topic::ReplyModes, choice) => {
                say!(self, "CLIENT REPLY {}", if choice == 0 { "SKIP" } else { "OFF" });
                (0..=choice).for_each(|_| self.any_plain());
                self.maybe_await();
                say!(self, "CLIENT REPLY ON");
            }
            (Topic::Disorder, _) => self.disorder(),
        }
    }

    fn large_values(&mut self) {
        let (owner, value, length) = (self.owner, self.value(), self.scenario.large_value);
        say!(self, "SET plain:large:{owner} {value}{}", "v".repeat(length));
        self.steps.push_back(Step::Await);
        if self.rng.u8(..4) == 0 {
            self.steps.push_back(Step::StopReading(Duration::from_millis(self.rng.u64(..700))));
        }
        for _ in 0..self.rng.u8(1..4) {
            say!(self, "GET plain:large:{owner}");
            self.maybe_await();
        }
        if self.rng.bool() {
            say!(self, "GETDEL plain:large:{owner}");
        }
    }

    fn transaction(&mut self, watches: bool) {
        let (owner, value) = (self.owner, self.value());
        if watches {
            say!(self, "WATCH plain:watched:{owner}");
            self.steps.push_back(Step::Await);
            self.any_plain();
            if self.scenario.topics.contains(&Topic::Wait) {
                say!(self, "WAIT 1 50");
            }
            let write = Step::Outside(format!("SET plain:watched:{owner} {value}"));
            self.steps.push_back(Step::Await);
            self.steps.extend(self.rng.bool().then_some(write));
        }
        say!(self, "MULTI");
        for _ in 0..self.rng.u8(..4) {
            self.maybe_await();
            match pick(self.rng, &self.scenario.topics) {
                topic @ (Topic::Deletes | Topic::Lists | Topic::Keys | Topic::Refusals)
                    if self.rng.bool() =>
                {
                    self.phrase(topic)
                }
                _ => self.any_plain(),
            }
        }
        say!(self, "{}", pick(self.rng, &["EXEC", "EXEC", "EXEC", "DISCARD"]));
    }

    fn refused(&mut self) {
        match self.rng.u8(..5) {
            0 => say!(self, "FLUSHALL"),
            1 => say!(self, "FLUSHALL\0x"),
            2 => say!(self, "CONFIG set dir /"),
            3 => say!(self, "EVAL {} 0", scripts::FLUSH),
            _ => say!(self, "GET secret:{}", self.owner),
        }
    }

    fn change_login(&mut self) {
        match self.rng.u8(..7) {
            0 => say!(self, "AUTH app wrong"),
            1 => say!(self, "SELECT {}", self.rng.u8(..3)),
            2 => say!(self, "RESET"),
            3 => {
                say!(self, "RESET");
                self.log_in();
            }
            4 => {
                self.profile = Profile::new(self.scenario.setup, self.rng);
                self.log_in();
            }
            _ => say!(self, "ACL WHOAMI"),
        }
    }

    fn disorder(&mut self) {
        let (owner, mut may_queue) = (self.owner, false);
        for _ in 0..self.rng.u8(1..10) {
            match self.rng.u8(..12) {
                0..3 => {
                    let name = pick(self.rng, &["MULTI", "MULTI", "EXEC", "EXEC", "DISCARD"]);
                    may_queue = name == "MULTI";
                    say!(self, "{name}");
                }
                // Without replies, the array that Redis gives for EXEC is not RESP.
                3 | 4 if may_queue => say!(self, "CLIENT REPLY ON"),
                3 | 4 => say!(self, "CLIENT REPLY {}", pick(self.rng, &["ON", "OFF", "SKIP"])),
                5 => say!(self, "{}", pick(self.rng, &["", "RESET", "SELECT 1"])),
                6 => say!(
                    self,
                    "{}",
                    pick(self.rng, &["HELLO 2", "HELLO 3", "SELECT 0", "SELECT 2"])
                ),
                7 if self.rng.bool() => say!(self, "WATCH plain:watched:{owner}"),
                // Redis 6.2 confirms no subscription while replies are off, and the proxy does.
                7 if self.scenario.setup.product != Product::Redis6 => match self.rng.u8(..3) {
                    0 => say!(self, "UNSUBSCRIBE"),
                    _ => say!(self, "SUBSCRIBE news:{owner} other:{owner}"),
                },
                8 if self.rng.bool() => self.refused(),
                // Redis 8.8 would answer it or not, by how the bytes arrive.
                8 if self.scenario.setup.product != Product::Redis8 => say!(self, "AUTH app wrong"),
                9 => self.phrase(Topic::Deletes),
                10 => self.steps.push_back(Step::Await),
                _ => self.any_plain(),
            }
        }
        // CLIENT REPLY SKIP may hide the first reply.
        say!(self, "RESET");
        say!(self, "RESET");
        self.log_in();
    }
}
