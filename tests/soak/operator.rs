//! What happens to the servers during the run. The last third only has pauses, so its connections
//! grow old.

use std::{sync::atomic::Ordering::Relaxed, thread, time::Duration};

use crate::{
    client::Run,
    servers::Servers,
    support::{Proxy, eventually},
    user::{APP, NARROW, SHOP, User},
};

pub fn act(step: u32, servers: &mut Servers, proxies: &[Proxy], run: &Run) {
    match step {
        20 | 70 => fail_over(servers, proxies, run),
        8 | 38 | 62 => kill_clients(SHOP, servers, run),
        12 | 56 => kill_clients(APP, servers, run),
        16 => kill_clients(NARROW, servers, run),
        46 => rotate_password(servers, run),
        // A pause is no reason to close a client.
        _ if step % 10 == 3 => assert_eq!(servers.call("CLIENT PAUSE 300 WRITE"), "+OK¶"),
        _ if step % 10 == 7 => assert_eq!(servers.call("CLIENT PAUSE 300 ALL"), "+OK¶"),
        _ => {}
    }
}

/// Clients may be closed from the primary's death until every proxy has followed its successor.
fn fail_over(servers: &mut Servers, proxies: &[Proxy], run: &Run) {
    run.failovers.fetch_add(1, Relaxed);
    let primary = servers.kill_primary();
    for proxy in proxies {
        eventually("the proxy follows", || {
            let log = proxy.log();
            log.rsplit("is at ").next().unwrap().starts_with(&primary)
        });
    }
    servers.restart(*run.rotations.read());
    // The proxy closes the old primary's clients a moment after it has logged the change.
    thread::sleep(Duration::from_secs(2));
    run.failovers.fetch_add(1, Relaxed);
    println!("failed over to {primary}");
}

fn kill_clients(user: User, servers: &Servers, run: &Run) {
    run.kills.fetch_add(1, Relaxed);
    let killed = servers.call(&format!("CLIENT KILL USER {}", user.name));
    // The proxies need a moment to notice.
    thread::sleep(Duration::from_secs(1));
    run.kills.fetch_add(1, Relaxed);
    println!("killed {} connections of {}", killed.trim_matches([':', '¶']), user.name);
}

/// Adds a password, has new connections use it, and removes the old one.
fn rotate_password(servers: &Servers, run: &Run) {
    let before = *run.rotations.read();
    servers.set_user(SHOP, &format!(">{}", SHOP.password(before + 1)));
    *run.rotations.write() += 1;
    servers.set_user(SHOP, &format!("<{}", SHOP.password(before)));
    println!("changed the password of {}", SHOP.name);
}
