//! What a seed decides before the run starts. Each seed leaves most features out, so that those
//! that it has meet one another often.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    model::{Access, Product, Setup, User},
    network::{ProxyConfig, Quality},
    script::Topic,
};

pub const POLICY_TTL: Duration = Duration::from_mins(10);

/// Over the 16 KB that Redis does not count.
pub const OUTPUT_LIMIT: usize = 32 * 1024;

#[derive(Debug)]
pub struct Scenario {
    pub setup: Setup,
    pub proxies: usize,
    pub proxy: ProxyConfig,
    pub has_ttl_policy: bool,
    pub quality: Quality,
    /// The server's `timeout`.
    pub timeout: Option<Duration>,
    pub has_output_limit: bool,
    pub faults: Vec<Fault>,
    /// How many clients there are at first, and how many join later.
    pub clients: (usize, usize),
    /// About how many pipelines each of the first ones sends. Lanes open only under steady load.
    pub pipelines: usize,
    /// Most clients are this user, in this database and protocol, so that they can share lanes.
    pub usual: Profile,
    /// What clients do beside plain reads and writes.
    pub topics: Vec<Topic>,
    /// How many phrases in a hundred are about those topics.
    pub variety: u8,
    /// How many phrases in a hundred of the plain ones are writes.
    pub writes: u8,
    /// The longest pause between two of a client's pipelines.
    pub pace: Duration,
    pub large_value: usize,
    /// How many clients in a hundred hang up if a pause holds their commands for long.
    pub impatience: u8,
}

#[derive(Debug, Clone, Copy)]
pub struct Profile {
    pub user: User,
    pub db: usize,
    pub is_resp3: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    KillConnection,
    KillLane,
    KillUser,
    Restart,
    RefuseConnections,
    /// Other apps take every connection that `maxclients` leaves.
    FillServer,
    PauseWrites,
    PauseAll,
    Busy,
    StallConnection,
    StallServer,
    ChangePassword,
    /// The default user gains a password. Connections that are open stay logged in.
    RequirePassword,
    LagReplicas,
    FillDisk,
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        use {Access::*, Product::*};
        let products = [
            Redis6,
            Redis7,
            Redis8,
            Redis8,
            Valkey,
            Valkey,
            ResetLogsIn,
            IgnoresUnknown,
            LacksHello,
        ];
        let setup = Setup {
            product: pick(rng, &products),
            access: pick(rng, &[Open, Open, Password, Password, Certificate]),
        };
        let is_steady = rng.bool();
        let (workers, has_ttl_policy) = (pick(rng, &[1, 1, 1, 2, 3]), rng.u8(..3) == 0);
        let share = pick(
            rng,
            &["all", "all", "all", "all", "all", if is_steady { "reads" } else { "off" }],
        );
        let ttl =
            format!("[[ttl]]\nprefix = 'cache:'\nttl = {}\njitter = '10%'", POLICY_TTL.as_secs());
        let proxy = ProxyConfig {
            policy: format!("share = '{share}'\n{}", if has_ttl_policy { &ttl } else { "" }),
            // A smaller cap leaves no room for a lane.
            cap: (rng.u8(..4) == 0)
                .then(|| pick(rng, if is_steady { &[8, 16, 32] } else { &[2, 3, 4, 8] })),
            audits: rng.u8(..3) == 0,
            has_undo: rng.u8(..3) == 0,
            has_all_rules: rng.u8(..12) == 0,
            workers,
        };
        let mut faults =
            Vec::from_iter((0..pick(rng, &[0, 1, 1, 2, 3])).map(|_| pick(rng, &Fault::ALL)));
        // A known limit: where RESET logs a connection in, the pool cannot see a new password.
        faults
            .retain(|&it| !(it == Fault::RequirePassword && setup.product == Product::ResetLogsIn));
        let (timeout, has_output_limit) =
            ((rng.u8(..6) == 0).then_some(Duration::from_secs(2)), rng.u8(..8) == 0);
        let mut topics = Vec::from_iter((0..rng.u8(1..6)).map(|_| pick(rng, &Topic::ALL)));
        topics.extend(has_output_limit.then_some(Topic::LargeValues));
        topics.extend(faults.contains(&Fault::LagReplicas).then_some(Topic::Wait));
        // Whether these faults met a command shows only in its reply.
        if faults
            .iter()
            .any(|it| matches!(it, Fault::Busy | Fault::ChangePassword | Fault::FillDisk))
        {
            topics.retain(|topic| !matches!(topic, Topic::ReplyModes | Topic::Disorder));
        }
        // No reply shows whether a RESET came before the password or after it.
        let gains_password = faults.contains(&Fault::RequirePassword);
        topics
            .retain(|topic| !(gains_password && matches!(topic, Topic::Logins | Topic::Disorder)));
        // Before a login, Redis takes no argument over 16 KB.
        let may_be_huge = !(has_output_limit || gains_password) && setup.access != Password;

        let first = if proxy.cap == Some(8) { rng.usize(6..12) } else { rng.usize(2..6) };
        let clients = (first, rng.usize(if is_steady { 0..4 } else { 2..9 }));
        let millis =
            if timeout.is_some() { pick(rng, &[1, 300]) } else { pick(rng, &[0, 0, 2, 40]) };
        Self {
            proxies: if topics.contains(&Topic::Scripts) { 2 } else { pick(rng, &[1, 1, 1, 2]) },
            quality: Quality {
                fragments: pick(rng, &[0, 0, 10, 50]),
                delays: pick(rng, &[0, 0, 5, 50]),
                window: pick(rng, &[4096, 65_536, 65_536]),
            },
            clients,
            pipelines: if is_steady { 220 } else { 60 } / clients.0,
            usual: Profile::new(setup, rng),
            variety: pick(rng, if is_steady { &[1, 3, 10] } else { &[3, 10, 40] }),
            writes: pick(rng, &[10, 50, 90, 90]),
            impatience: pick(rng, &[0, 50, 100, 100]),
            pace: Duration::from_millis(millis),
            large_value: if may_be_huge && rng.u8(..3) == 0 { 300_000 } else { 12_000 },
            setup,
            proxy,
            has_ttl_policy,
            timeout,
            has_output_limit,
            faults,
            topics,
        }
    }
}

impl Profile {
    pub fn new(setup: Setup, rng: &mut Rng) -> Self {
        let user = pick(
            rng,
            &[
                User::Default,
                User::Default,
                User::App,
                User::App,
                User::App,
                User::Few,
                User::Tenant,
            ],
        );
        Self {
            db: usize::from(user == User::Tenant || rng.u8(..5) == 0),
            is_resp3: setup.product != Product::LacksHello && rng.u8(..4) == 0,
            user,
        }
    }
}

impl Fault {
    /// A pause of writes has the most ways to go wrong, so it is drawn twice as often.
    const ALL: [Self; 16] = [
        Self::KillConnection,
        Self::KillLane,
        Self::KillUser,
        Self::Restart,
        Self::RefuseConnections,
        Self::FillServer,
        Self::PauseWrites,
        Self::PauseWrites,
        Self::PauseAll,
        Self::Busy,
        Self::StallConnection,
        Self::StallServer,
        Self::ChangePassword,
        Self::RequirePassword,
        Self::LagReplicas,
        Self::FillDisk,
    ];
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
