use super::{named, search_service};
use crate::support::*;

const FULL: &str = "-ERR max number of clients reached¶";

#[test]
fn a_full_service_turns_away_only_its_own_new_clients() {
    let (server, proxy) = start(&search_service("max_clients = 2"));
    let mut admitted = [(); 2].map(|()| named(&proxy, "search"));
    admitted.iter_mut().for_each(|client| assert_eq!(client.call("PING"), "+PONG¶"));
    assert_eq!(named(&proxy, "search").send(&["SET k 1", "SET k 2"]).rest(), FULL);
    assert_eq!(server.calls("set"), 0);
    assert_eq!(named(&proxy, "shop").call("PING"), "+PONG¶");
    assert!(proxy.finding("too-many-clients").contains(r#""service":"search""#));

    let [mut staying, leaving] = admitted;
    drop(leaving);
    eventually("the place is free", || named(&proxy, "search").call("PING") == "+PONG¶");
    assert_eq!(staying.call("PING"), "+PONG¶");
}

#[test]
fn a_leaked_connection_is_closed_although_it_only_logged_in() {
    let (server, proxy) = start("[[service]]\nname = 'jobs'\nuser = 'jobs'\nmax_clients = 1");
    server.call("ACL SETUSER jobs on >secret ~* +get");
    let mut first = proxy.connect();
    assert_eq!(first.pipeline(&["AUTH jobs secret", "GET k"]), ["+OK¶", "$-1¶"]);
    assert_eq!(proxy.connect().send(&["AUTH jobs secret"]).rest(), format!("+OK¶{FULL}"));
    assert_eq!(first.call("GET k"), "$-1¶");
}

#[test]
fn many_clients_at_once_get_exactly_the_places_that_there_are() {
    let config = "[[service]]\nname = 'app'\naddr = '127.0.0.1'\nmax_clients = 5";
    let (_server, proxy) = start_with(config, &["--workers", "2"]);
    let mut clients = Vec::from_iter((0..40).map(|_| proxy.connect()));
    let replies = std::thread::scope(|scope| {
        let ping = |client| scope.spawn(|| Wire::try_call(client, "PING"));
        let threads = Vec::from_iter(clients.iter_mut().map(ping));
        Vec::from_iter(threads.into_iter().filter_map(|thread| thread.join().unwrap()))
    });
    assert_eq!(replies.iter().filter(|reply| *reply == "+PONG¶").count(), 5);
}

#[test]
fn a_lower_limit_keeps_the_clients_that_are_connected() {
    let (_server, proxy) = start(&search_service("max_clients = 3"));
    let mut clients = [(); 3].map(|()| named(&proxy, "search"));
    for limit in [3, 1] {
        proxy.reload(&search_service(&format!("max_clients = {limit}")));
        clients.iter_mut().for_each(|client| assert_eq!(client.call("PING"), "+PONG¶"));
        assert_eq!(named(&proxy, "search").call("PING"), FULL);
    }
}

#[test]
fn an_observed_service_is_only_reported() {
    let (_server, proxy) =
        start(&format!("mode = 'observe'\n{}", search_service("max_clients = 1")));
    let mut clients = [(); 2].map(|()| named(&proxy, "search"));
    clients.iter_mut().for_each(|client| assert_eq!(client.call("PING"), "+PONG¶"));
    assert!(proxy.finding("too-many-clients").contains("would block"));
}
