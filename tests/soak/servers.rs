//! A primary, its replica and three Sentinels.

use rustix::process::Signal;

use crate::{
    support::{Server, eventually, free_port},
    user::{USERS, User},
};

pub struct Servers {
    primary: Server,
    replica: Server,
    sentinels: [Server; 3],
}

impl Servers {
    pub fn start() -> Self {
        let primary = server(free_port(), None, 0);
        let replica = server(free_port(), Some(&primary), 0);
        let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", primary.port);
        // A busy machine must not cause a failover of its own.
        let config = [
            &*monitor,
            "sentinel down-after-milliseconds main 5000",
            "sentinel failover-timeout main 5000",
        ];
        let sentinels = [(); 3].map(|()| Server::launch(free_port(), &config, &["--sentinel"]));
        for sentinel in &sentinels {
            eventually("the Sentinels have met", || {
                sentinel.call("INFO sentinel").contains("slaves=1,sentinels=3")
            });
        }
        Self { primary, replica, sentinels }
    }

    pub fn sentinels(&self) -> [String; 3] {
        self.sentinels.each_ref().map(Server::address)
    }

    pub fn primary(&self) -> String {
        self.primary.address()
    }

    /// Runs an operator's command on the primary.
    pub fn call(&self, line: &str) -> String {
        self.primary.call(line)
    }

    /// Changes both servers, since users are not replicated.
    pub fn set_user(&self, user: User, rule: &str) {
        for server in [&self.primary, &self.replica] {
            assert_eq!(server.call(&format!("ACL SETUSER {} {rule}", user.name)), "+OK¶");
        }
    }

    /// Returns the address of the next primary.
    pub fn kill_primary(&mut self) -> String {
        self.primary.stop(Signal::KILL);
        self.replica.address()
    }

    /// Starts the killed server again, as a replica of the promoted one.
    pub fn restart(&mut self, rotations: u64) {
        let restarted = server(self.primary.port, Some(&self.replica), rotations);
        self.primary = std::mem::replace(&mut self.replica, restarted);
    }
}

fn server(port: u16, primary: Option<&Server>, rotations: u64) -> Server {
    let users = USERS.map(|user| {
        format!("user {} on >{} ~* &* {}", user.name, user.password(rotations), user.rights)
    });
    let role = primary.map(|primary| format!("replicaof 127.0.0.1 {}", primary.port));
    let config = users.iter().chain(&role).map(String::as_str);
    let server =
        Server::start_on(port, &config.chain(["repl-diskless-sync-delay 0"]).collect::<Vec<_>>());
    if primary.is_some() {
        server.logged("sync: Finished with success");
    }
    server
}
