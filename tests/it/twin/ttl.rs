//! A TTL policy acts on a write exactly when the write has run.

use super::harness::*;
use crate::support::*;

const POLICY: &str = "[[ttl]]\nprefix = 'c:'\nttl = '1h'\n";

#[test]
fn a_write_that_a_full_server_never_got_leaves_an_existing_key_without_a_ttl() {
    let config = format!("{POLICY}[limits]\nconnect_timeout = '2s'");
    let replies = twin(&[], &config, |server, app| {
        let (mut admin, mut holders) = (server.connect(), vec![app.client(&["WATCH k"])]);
        admin.pipeline(&["HSET c:h old 1", "CONFIG SET maxclients 1"]);
        eventually("no spare connection is left", || {
            holders.push(app.connect());
            holders.last_mut().unwrap().call("WATCH k") != "+OK¶"
        });
        let refusal = app.connect().send(&["PING", "HSET c:h new 1"]).rest();
        admin.call("CONFIG SET maxclients 100");
        drop(holders);
        app.restart();
        [code(&refusal), admin.call("HLEN c:h"), admin.call("TTL c:h")]
    });
    assert_eq!(replies, ["-ERR", ":1¶", ":-1¶"]);
}

/// On the direct route the app sets the TTL itself, which its old login still allows.
#[test]
fn a_counter_gets_its_ttl_after_its_client_has_left_and_the_password_has_changed() {
    let logins: [&[&str]; 3] =
        [&["AUTH app old"], &["AUTH app old", "CLIENT SETNAME web"], &["HELLO 3 AUTH app old"]];
    let have_ttls = on_both_routes(|route| {
        let server = Server::start(&[]);
        logins.map(|login| {
            server.connect().pipeline(&["DEL c:n", "ACL SETUSER app reset on >old ~* +@all"]);
            let mut app = route.to(&server.address(), POLICY, &[]);
            let [mut client, other] = app.busy_clients(login, &["INCRBY n 0"]);
            server.call("ACL SETUSER app resetpass >new");
            client.call("INCR c:n");
            if route == Route::Direct {
                client.call("EXPIRE c:n 3600");
            }
            drop((client, other));
            // The next clients would take any connection that has come free.
            let next = [(); 4].map(|()| app.client(&["AUTH app new"]));
            drop(next);
            app.restart();
            server.connect().integer("TTL c:n") > 3500
        })
    });
    assert_eq!(have_ttls, [true; 3]);
}

#[test]
fn a_key_gets_its_ttl_after_its_only_script_has_failed_and_the_server_has_gained_a_password() {
    needs_all_rights();
    let server = Server::start(&[]);
    let config = format!("{POLICY}[rules.mass-delete]\naction = 'off'");
    let (mut admin, proxy) = (server.connect(), Proxy::start(&server, &config, &[]));
    let mut client = proxy.connect();
    let reply = client.call("EVAL \"redis.call('incr', KEYS[1]) error('late')\" 1 c:n");
    assert_eq!(code(&reply), "-ERR");
    admin.call("ACL SETUSER default resetpass >pw");
    drop(client);
    eventually("the key has its TTL", || admin.integer("TTL c:n") > 3500);
}
