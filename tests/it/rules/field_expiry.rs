//! The `expiry-unit` rule on the fields of a hash.

use crate::support::*;

#[test]
fn a_duration_given_as_a_timestamp_does_not_delete_the_field() {
    let (server, proxy) = start("[rules.expiry-unit]\naction = 'block'");
    server.call("HSET cart:1 item 1");
    let mut client = proxy.connect();
    for line in [
        "HEXPIREAT cart:1 3600 FIELDS 1 item",
        "HPEXPIREAT cart:1 60000 NX FIELDS 1 item",
        "HGETEX cart:1 EXAT 3600 FIELDS 1 item",
        "HSETEX cart:1 PXAT 60000 FIELDS 1 item 2",
    ] {
        assert!(client.call(line).starts_with("-NOPERM respguard[expiry-unit]"), "{line}");
    }
    assert_eq!(server.call("HGET cart:1 item"), "$1¶1¶");
    // A server that lacks these commands gives its own error.
    for line in ["HEXPIRE cart:1 3600 FIELDS 1 item", "HSETEX cart:1 FIELDS 1 EXAT 3600"] {
        assert_eq!(client.call(line), server.call(line));
    }
}
