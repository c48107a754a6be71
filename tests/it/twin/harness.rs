//! Runs a scenario once on each route, with a server of its own for each.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use crate::support::*;

/// Returns the outcome on which both routes agree. `server` holds lines of redis.conf, and
/// `config` is the proxy's.
#[track_caller]
pub fn twin<T: PartialEq + Debug + Send>(
    server: &[&str],
    config: &str,
    scenario: impl Fn(&Server, &mut Endpoint) -> T + Sync,
) -> T {
    on_both_routes(|route| {
        let server = Server::start(server);
        scenario(&server, &mut route.to(&server.address(), config, &[]))
    })
}

/// Like [`twin`], for a scenario that starts its own server.
#[track_caller]
pub fn on_both_routes<T: PartialEq + Debug + Send>(scenario: impl Fn(Route) -> T + Sync) -> T {
    let rights = Rights::of_this_test();
    let run = &|route| {
        if rights == Rights::All {
            needs_all_rights();
        }
        scenario(route)
    };
    let [direct, proxied] = thread::scope(|scope| {
        let runs = [Route::Direct, Route::Proxied].map(|route| {
            let thread = thread::Builder::new().name(format!("{route:?}"));
            thread.spawn_scoped(scope, move || run(route)).unwrap()
        });
        runs.map(|run| run.join())
    });
    let direct = direct.expect("the scenario failed on a direct connection");
    let proxied = proxied.expect("the scenario failed through the proxy");
    assert_eq!(direct, proxied, "left is direct, and right is through the proxy");
    direct
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Direct,
    Proxied,
}

impl Route {
    pub fn to(self, upstream: &str, config: &str, args: &[&str]) -> Endpoint {
        let args = [&["--upstream", upstream, "--http", "127.0.0.1:0"], args].concat();
        let proxy = (self == Self::Proxied).then(|| Proxy::launch(config, &args));
        Endpoint { route: self, upstream: upstream.into(), config: config.into(), proxy }
    }
}

/// Where an app connects: the server itself, or a proxy in front of it.
pub struct Endpoint {
    route: Route,
    upstream: String,
    config: String,
    proxy: Option<Proxy>,
}

impl Endpoint {
    pub fn connect(&self) -> Wire {
        self.proxy.as_ref().map_or_else(|| Wire::connect(&self.upstream), Proxy::connect)
    }

    /// A client that has run these commands, such as a login.
    #[track_caller]
    pub fn client(&self, setup: &[&str]) -> Wire {
        let mut client = self.connect();
        setup.iter().for_each(|line| succeed(&mut client, line));
        client
    }

    /// Runs the commands for a client that then leaves, and returns the replies.
    pub fn visit(&self, lines: &[&str]) -> Vec<String> {
        let mut client = self.connect();
        let replies = lines.iter().map(|line| client.call(line)).collect();
        leave(client);
        replies
    }

    /// Clients that have run `setup`, and have been [kept busy](Self::keep_busy) with `lines`.
    #[track_caller]
    pub fn busy_clients<const N: usize>(&self, setup: &[&str], lines: &[&str]) -> [Wire; N] {
        let mut clients = [(); N].map(|()| self.client(setup));
        self.keep_busy(&mut clients, lines, Duration::ZERO);
        clients
    }

    /// The clients take turns at each line for at least `time`, and until lanes carry some of that.
    #[track_caller]
    pub fn keep_busy(&self, clients: &mut [Wire], lines: &[&str], time: Duration) {
        const ROUNDS: usize = 20;
        let mut take_turns = || {
            for line in lines.repeat(ROUNDS) {
                clients.iter_mut().for_each(|client| succeed(client, line));
            }
        };
        let shared = || Some(self.proxy.as_ref()?.metric("respguard_shared_commands_total"));
        let (start, goal) = (Instant::now(), shared().map(|before| before + ROUNDS as f64));
        eventually("lanes carry the clients' commands", || {
            take_turns();
            start.elapsed() >= time && shared() >= goal
        });
        // Reading the metric may have taken so long that a lane has closed.
        take_turns();
    }

    /// What `send` writes reaches the proxy at one moment, so that a lane merges it if it may.
    pub fn at_once(&self, send: impl FnOnce()) {
        self.proxy.iter().for_each(|proxy| proxy.signal(Signal::STOP));
        send();
        self.proxy.iter().for_each(|proxy| proxy.signal(Signal::CONT));
    }

    /// A second proxy for the same server.
    pub fn another(&self) -> Self {
        self.route.to(&self.upstream, &self.config, &[])
    }

    /// The old proxy finishes its work first, such as TTLs that are due.
    pub fn restart(&mut self) {
        self.proxy.iter_mut().for_each(|proxy| assert!(proxy.stop(Signal::TERM).success()));
        *self = self.another();
    }
}

/// Returns once the other side has closed too, so a proxy has the client's connection back.
pub fn leave(mut client: Wire) {
    client.half_close().rest();
}

/// The first word of an error, or else the whole reply.
pub fn code(reply: &str) -> String {
    if reply.starts_with('-') { reply.split([' ', '¶']).next().unwrap() } else { reply }.into()
}

/// How many connections wait in a blocking command or for the end of a pause.
pub fn blocked(server: &Server) -> usize {
    server.info("blocked_clients").parse().unwrap()
}

#[track_caller]
fn succeed(client: &mut Wire, line: &str) {
    let reply = client.call(line);
    assert!(!reply.starts_with('-'), "{line} gave {reply}");
}
