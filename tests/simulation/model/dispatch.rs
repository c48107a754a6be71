//! The checks before a command runs, in Redis's order, and transactions.

use super::{
    Pause, Product, Record, Server, Spec, User, Write,
    commands::{Class, is_forbidden},
    connection::{Blocked, Transaction},
    record::{sender_of, summary},
    resp::Reply,
};

const BUSY: &str = "BUSY Redis is busy running a script. You can only call SCRIPT KILL.";
const NOAUTH: &str = "NOAUTH Authentication required.";

impl Server {
    /// Answers with this error as if the command had failed a check.
    pub fn reject(&mut self, at: usize, name: &str, error: String) {
        let connection = &mut self.connections[at];
        if name == "EXEC" {
            connection.end_transaction();
            self.say(
                at,
                Reply::error(format!("EXECABORT Transaction discarded because of: {error}")),
            );
        } else {
            connection.transaction.iter_mut().for_each(|it| it.is_aborted = true);
            self.say(at, Reply::error(error));
        }
        self.connections[at].end_command();
    }

    pub(super) fn dispatch(&mut self, at: usize, words: Vec<&str>) {
        let Some(&first) = words.first() else { return self.connections[at].end_command() };
        let (name, mut words) = (first.to_ascii_uppercase(), words);
        words[0] = &name;
        self.log.iter_mut().for_each(|log| log.push((at, words.join(" "))));
        let spec = Spec::of(&name).filter(|_| self.has_command(&words));
        if let Some(owner) = sender_of(&words) {
            self.records.push(Record::Used { connection: at, owner, name: name.clone() });
        }
        assert!(!is_forbidden(&words) || self.is_unknown_sha(&words), "{words:?} went upstream");
        let is_anonymous = self.connections[at].user.is_none();
        let spec = match spec {
            None if is_anonymous && self.setup.product == Product::Valkey => {
                return self.reject(at, &name, NOAUTH.into());
            }
            None => return self.reject_unknown(at, first),
            Some(spec) => spec,
        };
        if let Some(error) = self.objection(at, spec, &words) {
            return self.reject(at, &name, error);
        } else if self.is_held(at, &name) {
            return self.connections[at].blocked = Some(Blocked::Paused);
        }
        let runs_at_once =
            matches!(&*name, "EXEC" | "DISCARD" | "MULTI" | "WATCH" | "RESET" | "QUIT");
        let reply = match &mut self.connections[at].transaction {
            Some(transaction) if !runs_at_once => {
                transaction.queued.push(words.iter().map(|&word| word.into()).collect());
                Reply::Status("QUEUED")
            }
            _ => {
                self.keyspace.begin_command();
                self.run(at, &words)
            }
        };
        self.say(at, reply);
        if self.connections[at].blocked.is_none() {
            self.connections[at].end_command();
        }
    }

    pub(super) fn run(&mut self, at: usize, words: &[&str]) -> Reply {
        let (class, before) = (Spec::of(words[0]).unwrap().class, self.keyspace.offset);
        let db = self.connections[at].db;
        let reply = match class {
            Class::Transaction => return self.transact(at, words),
            Class::Login | Class::Admin | Class::Other => return self.run_on_connection(at, words),
            Class::Script => self.run_script(db, words),
            Class::Read | Class::Write | Class::Survey => self.keyspace.run(db, words),
        };
        self.publish_changes();
        let connection = &mut self.connections[at];
        if let (["BLPOP", key, _], Reply::NilArray, None) = (words, &reply, &connection.transaction)
        {
            connection.blocked = Some(Blocked::Pop((*key).into()));
            return Reply::Nothing;
        } else if self.keyspace.offset > before {
            connection.offset = self.keyspace.offset;
        }
        if let (Class::Write | Class::Script, Some(owner)) = (class, sender_of(words)) {
            let write = Write { user: connection.user, db, command: summary(words) };
            let offset = if self.keyspace.offset > before { connection.offset } else { 0 };
            self.records.push(Record::Wrote { connection: at, owner, write, offset });
        }
        reply
    }

    /// Breaks the watches on the keys that have been written, and records those that were deleted.
    pub(super) fn publish_changes(&mut self) {
        for key in self.keyspace.touched.drain(..) {
            for connection in &mut self.connections {
                connection.is_watch_broken |= connection.watched.contains(&key);
            }
        }
        self.records.append(&mut self.keyspace.deleted);
    }

    fn has_command(&self, words: &[&str]) -> bool {
        words[0] != "HELLO" || self.setup.product != Product::LacksHello
    }

    fn reject_unknown(&mut self, at: usize, name: &str) {
        let is_expected = name.starts_with("respguard") || name.eq_ignore_ascii_case("HELLO");
        assert!(is_expected, "the model lacks the command {name}");
        let error = format!("ERR unknown command '{name}', with args beginning with: ");
        if self.setup.product == Product::IgnoresUnknown {
            self.say(at, Reply::error(error));
            self.connections[at].end_command();
        } else {
            self.reject(at, name, error);
        }
    }

    fn objection(&self, at: usize, spec: Spec, words: &[&str]) -> Option<String> {
        let (connection, product, name) = (&self.connections[at], self.setup.product, words[0]);
        let lower = || name.to_ascii_lowercase();
        let lacks_login = connection.user.is_none() && !spec.is_open_to_all(name, product);
        let lacks_option = product == Product::Redis6 && name == "PEXPIRE" && words.len() > 3;
        let is_nested = matches!(words, ["MULTI"] | ["WATCH", ..] | ["CLIENT", "REPLY", ..]);
        let is_for_subscribers =
            matches!(name, "SUBSCRIBE" | "UNSUBSCRIBE" | "PING" | "RESET" | "QUIT");
        let runs_while_busy = match words {
            ["SELECT", ..] | ["CLIENT", "SETNAME" | "SETINFO", ..] => product == Product::Valkey,
            _ => matches!(spec.class, Class::Login | Class::Transaction) && name != "EXEC",
        };
        Some(if lacks_login && product == Product::Valkey {
            NOAUTH.into()
        } else if !spec.accepts(words.len()) || lacks_option {
            format!("ERR wrong number of arguments for '{}' command", lower())
        } else if let Some(error) =
            self.subcommand_error(words).filter(|_| product != Product::Redis6)
        {
            error
        } else if lacks_login {
            NOAUTH.into()
        } else if product == Product::Valkey && is_nested && connection.transaction.is_some() {
            format!("ERR Command '{}' not allowed inside a transaction", lower())
        } else if let Some(denial) = self.denial(at, spec, words) {
            denial
        } else if connection.is_subscriber() && !is_for_subscribers {
            format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
                lower()
            )
        } else if self.is_busy && !runs_while_busy {
            BUSY.into()
        } else {
            return None;
        })
    }

    /// Redis 6.2 finds an unknown subcommand only when it runs the command.
    pub(super) fn subcommand_error(&self, words: &[&str]) -> Option<String> {
        let is_missing = match words {
            ["CLIENT", "SETINFO", ..] => !self.setup.product.has_setinfo(),
            ["SCRIPT", "SHOW", ..] => self.setup.product != Product::Valkey,
            _ => false,
        };
        is_missing.then(|| format!("ERR unknown subcommand '{}'. Try {} HELP.", words[1], words[0]))
    }

    fn denial(&self, at: usize, spec: Spec, words: &[&str]) -> Option<String> {
        let (connection, name) = (&self.connections[at], words[0]);
        let user = connection.user?;
        let db = match *words {
            ["SELECT", db] => db.parse().ok().filter(|&db| db < super::DATABASES),
            _ if spec.has_key() || matches!(spec.class, Class::Survey | Class::Script) => {
                Some(connection.db)
            }
            _ => None,
        };
        if !spec.is_open_to(user, name, self.setup.product) {
            let (user, name) = (user.name(), name.to_ascii_lowercase());
            Some(format!("NOPERM User {user} has no permissions to run the '{name}' command"))
        } else if user == User::App && spec.has_key() && words[1].starts_with("secret:") {
            Some("NOPERM No permissions to access a key".into())
        } else if user == User::Tenant && self.setup.product == Product::Valkey && db == Some(0) {
            Some("NOPERM No permissions to access database".into())
        } else {
            None
        }
    }

    fn is_held(&self, at: usize, name: &str) -> bool {
        let mut queued = self.connections[at].transaction.iter().flat_map(|it| &it.queued);
        match self.pause {
            None => false,
            Some(Pause::All) => true,
            Some(Pause::Write) if name == "EXEC" => {
                queued.any(|words| Spec::may_replicate(&words[0]))
            }
            Some(Pause::Write) => Spec::may_replicate(name),
        }
    }

    fn transact(&mut self, at: usize, words: &[&str]) -> Reply {
        let connection = &mut self.connections[at];
        match (words[0], connection.transaction.is_some()) {
            ("MULTI", false) => connection.transaction = Some(Transaction::default()),
            ("MULTI", true) => return Reply::error("ERR MULTI calls can not be nested"),
            ("WATCH", false) => connection.watched.push((connection.db, words[1].into())),
            ("WATCH", true) => return Reply::error("ERR WATCH inside MULTI is not allowed"),
            ("UNWATCH", _) => connection.unwatch(),
            ("DISCARD", true) => _ = connection.end_transaction(),
            ("EXEC", true) => return self.execute(at),
            (name, _) => return Reply::error(format!("ERR {name} without MULTI")),
        }
        Reply::OK
    }

    fn execute(&mut self, at: usize) -> Reply {
        let connection = &mut self.connections[at];
        let Transaction { queued, is_aborted } =
            connection.transaction.replace(<_>::default()).unwrap();
        let reply = if is_aborted {
            Reply::error("EXECABORT Transaction discarded because of previous errors.")
        } else if connection.is_watch_broken {
            Reply::NilArray
        } else {
            self.say(at, Reply::ArrayOf(queued.len()));
            for words in &queued {
                let reply = self.run(at, &Vec::from_iter(words.iter().map(String::as_str)));
                self.say(at, reply);
            }
            Reply::Nothing
        };
        self.connections[at].end_transaction();
        reply
    }
}
