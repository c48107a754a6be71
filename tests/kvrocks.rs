//! Twin tests on Kvrocks, where RESET makes a connection an administrator's.

#[path = "it/twin/harness.rs"]
pub mod harness;
#[path = "it/support/mod.rs"]
pub mod support;

use std::{fmt::Debug, fs, process::Command};

use harness::{Endpoint, code, on_both_routes};
use support::{Process, Wire, eventually, free_port};

fn twin<T: PartialEq + Debug + Send>(config: &str, scenario: fn(&Endpoint) -> T) -> T {
    on_both_routes(|route| {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let settings = format!("bind 127.0.0.1\nport {port}\ndir .\nworkers 1\nrequirepass pw\n");
        fs::write(folder.path().join("kvrocks.conf"), settings).unwrap();
        let mut server =
            Process::spawn(Command::new("kvrocks").args(["-c", "kvrocks.conf"]), folder);
        let address = format!("127.0.0.1:{port}");
        eventually("Kvrocks answers", || {
            assert!(!server.has_exited(), "Kvrocks did not start");
            Wire::try_connect(&address).is_ok_and(|mut wire| wire.try_call("AUTH pw").is_some())
        });
        scenario(&route.to(&address, config, &[]))
    })
}

#[test]
fn a_client_that_has_not_logged_in_gets_nothing_from_one_that_has_left() {
    let replies = twin("", |app| {
        [(); 5].map(|()| {
            let owner = app.visit(&["AUTH pw", "SET secret 1"]).concat();
            owner + &code(&app.visit(&["GET secret"])[0])
        })
    });
    assert_eq!(replies, ["+OK¶+OK¶-NOAUTH"; 5]);
}

#[test]
fn under_a_cap_a_client_that_has_not_logged_in_gets_nothing_from_an_idle_one() {
    let replies = twin("[limits]\nupstream_connections = 1", |app| {
        let mut owner = app.client(&["AUTH pw", "SET secret 1"]);
        let mut stranger = app.connect();
        [(); 3].map(|()| code(&stranger.call("GET secret")) + &owner.call("GET secret"))
    });
    assert_eq!(replies, ["-NOAUTH$1¶1¶"; 3]);
}
