//! A connection's user and id belong to one client.

use std::io::{Read, Write};

use super::harness::*;
use crate::{
    support::*,
    tls::{Authority, tls_server},
};

#[test]
fn every_client_has_the_user_of_the_certificate() {
    let (is_supported, visits) = on_both_routes(|route| {
        let ca = Authority::new("ca");
        let (server, port) = tls_server(&ca, &["user app on ~app:* +@all"]);
        let is_supported = server.call("CONFIG SET tls-auth-clients-user CN") == "+OK¶";
        assert_eq!(is_supported, server.is_at_least(7, 2));
        let identity = ca.issue("app");
        let config = format!("[tls]\nupstream_ca = {:?}\n", ca.path());
        let config = config + &identity.settings("upstream_");
        let app = route.to(&format!("rediss://localhost:{port}"), &config, &[]);
        let requests = encode(&["ACL WHOAMI", "GET secret", "QUIT"]);
        let visit = |()| match route {
            Route::Proxied => app.connect().write(&requests).rest(),
            Route::Direct => {
                let mut stream = ca.connect(&format!("127.0.0.1:{port}"), Some(&identity));
                let mut replies = Vec::new();
                stream.write_all(&requests).unwrap();
                // Some servers close without ending TLS first.
                _ = stream.read_to_end(&mut replies);
                show(&replies)
            }
        };
        (is_supported, [(); 6].map(visit))
    });
    let expected = if is_supported { "$3¶app¶-NOPERM" } else { "$7¶default¶$-1¶" };
    assert!(visits.iter().all(|replies| replies.starts_with(expected)), "{visits:?}");
}

/// Runs a command that shows the id of a client called `first`, and returns that id.
fn id_from(client: &mut Wire, line: &str) -> String {
    let reply = client.call(line);
    let mut rows = reply.split(['¶', '\n']);
    let id = match line {
        "HELLO" => rows.skip_while(|&row| row != "id").nth(1),
        "CLIENT ID" => rows.next(),
        _ => rows.find(|row| row.contains(" name=first ")).and_then(|row| row.split(' ').next()),
    };
    id.unwrap().trim_start_matches([':', 'i', 'd', '=']).to_owned()
}

const WAYS_TO_AN_ID: [&str; 4] = ["HELLO", "CLIENT ID", "CLIENT INFO", "CLIENT LIST"];

#[test]
fn invalidations_for_a_departed_client_reach_no_later_one() {
    needs_all_rights();
    let replies = twin(&[], "", |server, app| {
        WAYS_TO_AN_ID.map(|line| {
            let mut first = app.client(&["CLIENT SETNAME first"]);
            let redirect =
                format!("CLIENT TRACKING ON BCAST REDIRECT {}", id_from(&mut first, line));
            let _tracker = app.client(&[&redirect]);
            leave(first);
            let later = [(); 3].map(|()| app.client(&["HELLO 3"]));
            server.call("SET secret:name 1");
            later.map(|mut client| client.call("PING"))
        })
    });
    assert_eq!(replies, [["+PONG¶"; 3]; 4]);
}

#[test]
fn large_invalidations_for_a_busy_client_arrive_whole_between_its_replies() {
    let outcome = twin(&[], "", |server, app| {
        server.call("SET k v");
        let mut clients = [(); 2].map(|()| app.client(&["HELLO 3"]));
        let id = id_from(&mut clients[0], "HELLO");
        let _tracker = app.client(&[&format!("CLIENT TRACKING ON BCAST REDIRECT {id}")]);
        [(); 5].map(|()| {
            app.keep_busy(&mut clients, &["GET k"], Default::default());
            let target = &mut clients[0];
            app.at_once(|| {
                server.call("EVAL \"redis.call('SET', string.rep('x', 4000000), 1)\" 0");
                target.send(&["GET k"]);
            });
            let mut lengths = [(); 2].map(|()| target.frame().map(|frame| frame.len()));
            lengths.sort();
            lengths
        })
    });
    assert_eq!(outcome, [[Some(7), Some(4_000_037)]; 5]);
}

/// Returns the reply to CLIENT UNBLOCK, once later clients wait in BLPOP.
fn unblock_later(server: &Server, app: &Endpoint, id: &str) -> String {
    let mut later = [(); 3].map(|()| app.connect());
    later.iter_mut().for_each(|client| _ = client.send(&["BLPOP jobs 0"]));
    eventually("they wait", || blocked(server) == later.len());
    let reply = server.call(&format!("CLIENT UNBLOCK {id}"));
    later.into_iter().for_each(leave);
    reply
}

#[test]
fn unblocking_a_departed_client_wakes_no_later_one() {
    needs_all_rights();
    let replies = twin(&[], "", |server, app| {
        WAYS_TO_AN_ID.map(|line| {
            let mut first = app.client(&["CLIENT SETNAME first"]);
            let id = id_from(&mut first, line);
            leave(first);
            unblock_later(server, app, &id)
        })
    });
    assert_eq!(replies, [":0¶"; 4]);
}

#[test]
fn an_id_that_another_client_has_listed_does_not_pass_to_a_later_one() {
    needs_all_rights();
    let reply = twin(&[], "", |server, app| {
        let (first, mut observer) = (app.client(&["CLIENT SETNAME first"]), app.connect());
        let id = id_from(&mut observer, "CLIENT LIST");
        leave(first);
        unblock_later(server, app, &id)
    });
    assert_eq!(reply, ":0¶");
}

#[test]
fn the_id_from_hello_stays_the_clients_own_while_it_is_busy() {
    let outcome = twin(&[], "", |server, app| {
        let mut clients = [app.connect(), app.connect(), app.connect()];
        let id = id_from(&mut clients[0], "HELLO");
        app.keep_busy(&mut clients, &["GET k", "DEL none"], Default::default());
        clients[0].send(&["BLPOP jobs 0"]);
        eventually("it waits", || blocked(server) == 1);
        [server.call(&format!("CLIENT UNBLOCK {id}")), clients[0].reply()]
    });
    assert_eq!(outcome, [":1¶", "*-1¶"]);
}

#[test]
fn a_new_password_or_a_disabled_user_keeps_out_only_new_clients() {
    for change in ["ACL SETUSER app resetpass >new", "ACL SETUSER app off"] {
        let outcome =
            twin(&["requirepass admin", "user app on >pw ~* +@all"], "", |server, app| {
                let old: [_; 3] = app.busy_clients(&["AUTH app pw"], &["GET k", "DEL none"]);
                app.visit(&["AUTH app pw", "GET k"]);
                server.connect().pipeline(&["AUTH admin", change]);
                let new = app.visit(&["AUTH app pw", "GET k", "INCR n"]);
                let old = old.map(|mut client| client.call("INCR n") + &client.call("PING"));
                (new.iter().map(|reply| code(reply)).collect::<String>(), old.concat())
            });
        assert_eq!(outcome.0, "-WRONGPASS-NOAUTH-NOAUTH", "{change}");
        assert_eq!(outcome.1, ":1¶+PONG¶:2¶+PONG¶:3¶+PONG¶", "{change}");
    }
}

#[test]
fn a_busy_client_that_changes_its_user_has_the_new_users_rights_at_once() {
    let users = ["user wide on >pw ~* +@all", "user narrow on >pw ~app:* +@all"];
    let replies = twin(&users, "", |_, app| {
        let [mut client, _other] = app.busy_clients(&["AUTH wide pw"], &["GET k", "DEL k"]);
        ["AUTH narrow wrong", "GET k", "AUTH narrow pw", "GET k", "DEL k"]
            .map(|line| code(&client.call(line)))
    });
    assert_eq!(replies, ["-WRONGPASS", "$-1¶", "+OK¶", "-NOPERM", "-NOPERM"]);
}
