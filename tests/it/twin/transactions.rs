//! A refusal aborts its transaction, also on a server where an unknown command does not.

use std::{io::Write, net::TcpListener, thread};

use super::harness::*;
use crate::support::*;

/// A server's error for an unknown command with this name.
type Wording = fn(&str) -> String;

const DRAGONFLY: Wording = |name| format!("-ERR unknown command `{}`\r\n", name.to_uppercase());
const GARNET: Wording = |_| "-ERR unknown command\r\n".into();

/// Answers unknown commands itself, so that they abort nothing, and passes the rest to `server`.
fn lenient(server: &Server, wording: Wording) -> String {
    let (listener, upstream) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.address());
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (client, upstream) = (Wire::over(client.into()), upstream.clone());
            client.socket.set_read_timeout(None).unwrap();
            thread::spawn(move || serve(client, &upstream, wording));
        }
    });
    address
}

fn serve(mut client: Wire, upstream: &str, wording: Wording) -> Option<()> {
    let (mut server, mut commands) =
        (Wire::try_connect(upstream).ok()?, Wire::try_connect(upstream).ok()?);
    loop {
        let request = client.frame()?;
        let name = show(&request).split('¶').nth(2)?.to_owned();
        let reply = if commands.try_call(&format!("COMMAND INFO {name}"))? == "*1¶$-1¶" {
            wording(&name).into_bytes()
        } else {
            server.socket.write_all(&request).ok()?;
            server.frame()?
        };
        client.socket.write_all(&reply).ok()?;
    }
}

/// On the direct route it is the server's ACL that refuses FLUSHALL.
fn refusal_aborts(wording: Wording) {
    let lines = ["MULTI", "SET a 1", "FLUSHALL", "SET b 1", "EXEC", "EXISTS a b", "INCR n"];
    let outcomes = on_both_routes(|route| {
        let server = Server::start(&["user app on >pw ~* +@all -flushall"]);
        let app = route.to(&lenient(&server, wording), "", &[]);
        let mut client = app.client(&["AUTH app pw"]);
        let in_turn = lines.map(|line| code(&client.call(line))).join(" ");
        let pipelined: Vec<_> = client.pipeline(&lines).iter().map(|reply| code(reply)).collect();
        [in_turn, pipelined.join(" ")]
    });
    let aborted = "+OK¶ +QUEUED¶ -NOPERM +QUEUED¶ -EXECABORT :0¶";
    assert_eq!(outcomes, [format!("{aborted} :1¶"), format!("{aborted} :2¶")]);
}

#[test]
fn on_a_server_that_quotes_the_unknown_name_in_upper_case() {
    refusal_aborts(DRAGONFLY);
}

#[test]
fn on_a_server_that_does_not_quote_the_unknown_name() {
    refusal_aborts(GARNET);
}
