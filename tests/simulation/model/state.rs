//! The commands that read or change a connection's state.

use std::time::Duration;

use super::{
    Access, Cause, DATABASES, Product, Server, User,
    connection::{Blocked, Replies},
    resp::Reply,
};

impl Server {
    pub(super) fn run_on_connection(&mut self, at: usize, words: &[&str]) -> Reply {
        if let Some(error) = self.subcommand_error(words) {
            return Reply::error(error);
        }
        let connection = &mut self.connections[at];
        match *words {
            ["PING"] if connection.is_subscriber() => {
                Reply::Array(vec![Reply::bulk("pong"), Reply::bulk("")])
            }
            ["PING"] => Reply::Status("PONG"),
            ["PING", text] if connection.is_subscriber() => {
                Reply::Array(vec![Reply::bulk("pong"), Reply::bulk(text)])
            }
            ["PING" | "ECHO", text] => Reply::bulk(text),
            ["AUTH", _] if self.setup.access != Access::Password => {
                Reply::error("ERR AUTH <password> called without any password configured")
            }
            ["AUTH", password] => self.log_in(at, "default", password).unwrap_or(Reply::OK),
            ["AUTH", user, password] => self.log_in(at, user, password).unwrap_or(Reply::OK),
            ["HELLO", ref options @ ..] => self.hello(at, options),
            ["RESET"] => self.reset(at),
            ["QUIT"] => {
                self.say(at, Reply::OK);
                self.close(at, Cause::HungUp);
                Reply::Nothing
            }
            ["SELECT", db] => match db.parse() {
                Ok(db @ ..DATABASES) => {
                    connection.db = db;
                    Reply::OK
                }
                _ => Reply::error("ERR DB index is out of range"),
            },
            ["ACL", "WHOAMI"] => Reply::bulk_or_nil(connection.user.map(User::name)),
            ["CLIENT", ref words @ ..] => self.client(at, words),
            ["SCRIPT", ref words @ ..] => self.manage_scripts(words),
            ["SUBSCRIBE", ref channels @ ..] => {
                for &channel in channels {
                    self.connections[at].channels.insert(channel.into());
                    self.confirm(at, "subscribe", Some(channel.into()));
                }
                Reply::Nothing
            }
            ["UNSUBSCRIBE"] => loop {
                let channel = self.connections[at].channels.pop_first();
                self.confirm(at, "unsubscribe", channel);
                if self.connections[at].channels.is_empty() {
                    break Reply::Nothing;
                }
            },
            ["WAIT", wanted, millis] => self.wait(at, wanted != "0", millis.parse().unwrap()),
            ["MODULE.KEEP", text] => {
                connection.kept = Some(text.into());
                Reply::OK
            }
            ["MODULE.RECALL", _] => Reply::bulk_or_nil(connection.kept.clone()),
            ["COMMAND", "INFO", name] => Reply::Array(vec![describe(name)]),
            ["INFO", ..] => {
                Reply::Text("run_id:1\r\nconnected_clients:1\r\nmaxclients:99\r\n".into())
            }
            ["CONFIG", "GET", _] => Reply::Map(Vec::new()),
            ["SLOWLOG", "GET", ..] => Reply::Array(Vec::new()),
            _ => panic!("the model lacks {words:?}"),
        }
    }

    /// Returns what to answer if the login fails.
    fn log_in(&mut self, at: usize, name: &str, password: &str) -> Option<Reply> {
        let user = User::named(name).filter(|&user| match user {
            User::Default if self.setup.access != Access::Password => true,
            User::App => password == self.app_password,
            _ => password == user.first_password(),
        });
        let connection = &mut self.connections[at];
        if user.is_some() {
            connection.user = user;
            None
        } else if self.setup.product == Product::Redis8 && !connection.output.is_empty() {
            Some(Reply::Nothing)
        } else {
            Some(Reply::error("WRONGPASS invalid username-password pair or user is disabled."))
        }
    }

    fn hello(&mut self, at: usize, words: &[&str]) -> Reply {
        let mut options = words.get(1..).unwrap_or_default();
        if let ["AUTH", user, password, ref rest @ ..] = *options {
            options = rest;
            if let Some(failure) = self.log_in(at, user, password) {
                return failure;
            }
        }
        let connection = &mut self.connections[at];
        if connection.user.is_none() {
            return Reply::error(
                "NOAUTH HELLO must be called with the client already authenticated",
            );
        }
        match *options {
            ["SETNAME", name] => connection.name = Some(name.into()),
            _ => assert!(options.is_empty(), "the model lacks HELLO {words:?}"),
        }
        connection.is_resp3 = words.first().map_or(connection.is_resp3, |&version| version == "3");
        let (server, version) = match self.setup.product {
            Product::Redis6 => ("redis", "6.2.6"),
            Product::Redis8 => ("redis", "8.8.0"),
            Product::Valkey => ("valkey", "9.1.0"),
            _ => ("redis", "7.0.15"),
        };
        Reply::Map(vec![
            ("server", Reply::bulk(server)),
            ("version", Reply::bulk(version)),
            ("proto", Reply::Integer(if connection.is_resp3 { 3 } else { 2 })),
            ("id", Reply::Integer((self.first_id + at) as i64)),
            ("mode", Reply::bulk("standalone")),
            ("role", Reply::bulk("master")),
            ("modules", Reply::Array(Vec::new())),
        ])
    }

    /// A certificate's user does not come back, and the library's name stays.
    fn reset(&mut self, at: usize) -> Reply {
        let connection = &mut self.connections[at];
        let is_open =
            self.setup.access != Access::Password || self.setup.product == Product::ResetLogsIn;
        connection.user = is_open.then_some(User::Default);
        (connection.db, connection.is_resp3, connection.name) = (0, false, None);
        connection.end_transaction();
        connection.channels.clear();
        if connection.replies == Replies::Off {
            connection.replies = Replies::On;
        }
        Reply::Status("RESET")
    }

    fn client(&mut self, at: usize, words: &[&str]) -> Reply {
        let (connection, id) = (&mut self.connections[at], self.first_id + at);
        match *words {
            ["ID"] => return Reply::Integer(id as i64),
            ["INFO"] => return self.client_info(at),
            ["GETNAME"] => return Reply::bulk_or_nil(connection.name.clone()),
            ["SETNAME", name] => connection.name = (!name.is_empty()).then(|| name.into()),
            ["SETINFO", field, name] if field.eq_ignore_ascii_case("lib-name") => {
                connection.library = name.into()
            }
            ["SETINFO", _, _] => {}
            ["REPLY", "ON"] => connection.replies = Replies::On,
            ["REPLY", "OFF"] => connection.replies = Replies::Off,
            ["REPLY", "SKIP"] if connection.replies == Replies::Off => {}
            ["REPLY", "SKIP"] => connection.replies = Replies::SkipNext,
            _ => panic!("the model lacks CLIENT {words:?}"),
        }
        Reply::OK
    }

    fn client_info(&self, at: usize) -> Reply {
        let (connection, product) = (&self.connections[at], self.setup.product);
        let mut info = format!(
            "id={} addr=10.0.0.2:1 laddr=10.0.0.1:6379 name={} flags={} db={} sub={} user={}",
            self.first_id + at,
            connection.name.as_deref().unwrap_or_default(),
            if connection.channels.is_empty() { "N" } else { "P" },
            connection.db,
            connection.channels.len(),
            connection.user.map_or("", User::name),
        );
        if product != Product::Redis6 {
            info += if connection.is_resp3 { " resp=3" } else { " resp=2" };
        }
        if product.has_setinfo() {
            info += &format!(" lib-name={} lib-ver=", connection.library);
        }
        Reply::Text(info + "\n")
    }

    fn confirm(&mut self, at: usize, kind: &str, channel: Option<String>) {
        let count = Reply::Integer(self.connections[at].channels.len() as i64);
        let frame = Reply::Push(vec![Reply::bulk(kind), Reply::bulk_or_nil(channel), count]);
        self.push(at, frame);
    }

    fn wait(&mut self, at: usize, wants_any: bool, millis: u64) -> Reply {
        let replicated = self.replicated();
        let connection = &mut self.connections[at];
        if connection.offset <= replicated {
            Reply::Integer(self.replicas)
        } else if !wants_any || connection.transaction.is_some() {
            Reply::Integer(0)
        } else {
            let until = (millis > 0).then(|| self.now + Duration::from_millis(millis));
            connection.blocked = Some(Blocked::Wait(until));
            Reply::Nothing
        }
    }
}

/// The module's commands look like plain reads, and only their connection's state tells otherwise.
fn describe(name: &str) -> Reply {
    let name = name.to_ascii_lowercase();
    if !name.starts_with("module.") {
        return Reply::Nil;
    }
    let flags = Reply::Array(vec![Reply::Status("readonly"), Reply::Status("fast")]);
    let mut fields = vec![Reply::Bulk(name), Reply::Integer(2), flags];
    fields.extend([1, 1, 1].map(Reply::Integer));
    fields.push(Reply::Array(Vec::new()));
    Reply::Array(fields)
}
