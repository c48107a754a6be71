//! Commands from outside the proxy: those of an operator, and of other apps.

use std::time::Duration;

use super::{Access, Cause, DATABASES, Server, User, resp::Reply};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    Write,
    All,
}

impl Server {
    /// Runs a command that needs no connection and gets no reply. A write goes to every database.
    pub fn operate(&mut self, command: &str) {
        match Vec::from_iter(command.split(' '))[..] {
            ["CLIENT", "PAUSE", _, "WRITE"] => self.pause = Some(Pause::Write),
            ["CLIENT", "PAUSE", _, "ALL"] => self.pause = Some(Pause::All),
            ["CLIENT", "UNPAUSE"] => self.pause = None,
            ["CLIENT", "KILL", "ID", id] => {
                self.close(id.parse::<usize>().unwrap() - self.first_id, Cause::Killed)
            }
            ["CLIENT", "KILL", "USER", name] => self.kill(|user| Some(user) == User::named(name)),
            ["CLIENT", "KILL", "TYPE", "normal"] => self.kill(|_| true),
            ["ACL", "SETUSER", "app", "resetpass", password] => {
                self.app_password = password[1..].into()
            }
            ["CONFIG", "SET", "requirepass", _] => self.setup.access = Access::Password,
            ["CONFIG", "SET", "timeout", seconds] => {
                self.timeout = Some(Duration::from_secs(seconds.parse().unwrap()))
            }
            ["CONFIG", "SET", "maxclients", count] => self.max_clients = count.parse().unwrap(),
            ["CONFIG", "SET", "client-output-buffer-limit", "\"normal", bytes, "0", "0\""] => {
                self.output_limit = bytes.parse().ok()
            }
            ["PUBLISH", channel, text] => self.publish(channel, text),
            ref write => {
                (0..DATABASES).for_each(|db| _ = self.keyspace.run(db, write));
                self.publish_changes();
            }
        }
        self.tick();
    }

    fn kill(&mut self, matches: impl Fn(User) -> bool) {
        for at in 0..self.connections.len() {
            if matches(self.connections[at].user.unwrap_or(User::Default)) {
                self.close(at, Cause::Killed);
            }
        }
    }

    fn publish(&mut self, channel: &str, text: &str) {
        for at in 0..self.connections.len() {
            if self.connections[at].channels.contains(channel) {
                self.push(at, Reply::Push(["message", channel, text].map(Reply::bulk).into()));
            }
        }
    }
}
