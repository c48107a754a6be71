use super::*;
use crate::resp::Reply;

fn name(line: &str) -> &'static str {
    CommandBuf::from_line(line).command().name()
}

fn changes(line: &str, reply: &str) -> Vec<(String, Change)> {
    let (mut found, reply) = (Vec::new(), reply.replace('¶', "\r\n"));
    CommandBuf::from_line(line)
        .command()
        .for_each_change(Some(&Reply::new(reply.as_bytes())), |key, change| {
            found.push((key.escape_ascii().to_string(), change))
        });
    found
}

#[test]
fn every_row_is_found_by_its_name_in_any_case() {
    for spec in &COMMANDS[1..] {
        assert_eq!(find(spec.name), Some(spec));
        assert_eq!(name(&spec.name.to_lowercase()), spec.name);
    }
}

#[test]
fn near_misses_are_unknown() {
    for line in ["\u{212a}EYS", "GET\0", "RESTORE\rASKING", "CONFIG|GET", "GE", ""] {
        assert_eq!(name(line), "UNKNOWN");
    }
    assert_eq!(CommandBuf::new(&["CONFIG GET"]).command().name(), "UNKNOWN");
    assert_eq!(name("CONFIG SET\0x"), "CONFIG");
    for (line, hidden) in [("FLUSHALL\0x", true), ("CONFIG SET\0", true), ("GET \0", false)] {
        assert_eq!(CommandBuf::from_line(line).command().hides_its_name(), hidden);
    }
}

#[test]
fn keys_are_found_by_position() {
    for (line, keys) in [
        ("GET", ""),
        ("MSET a 1 b 2", "a b"),
        ("BLPOP a b 0", "a b"),
        ("EVAL body 2 a b value", "a b"),
        ("EVAL body 9 a secret", ""),
        ("MSETEX 2 a 1 b 2 EX 5", "a b"),
        ("ZUNIONSTORE to 2 a b WEIGHTS 1 2", "to a b"),
        ("SORT l GET STORE ALPHA", "l"),
        ("SORT l STORE b store\0x c", "l c"),
        ("XREADGROUP GROUP STREAMS BLOCK STREAMS a b > >", "a b"),
        ("MIGRATE host 1  0 5 AUTH KEYS KEYS a b", "a b"),
        ("MIGRATE host 1 k 0 5 AUTH2 u KEYS", "k"),
    ] {
        let found = CommandBuf::from_line(line).command().keys().collect::<Vec<_>>().join(&b' ');
        assert_eq!(found, keys.as_bytes(), "{line}");
    }
}

#[test]
fn values_that_look_like_options_are_values() {
    let options = |line| CommandBuf::from_line(line).command().set_options();
    assert_eq!(options("SET NX NX"), Some(SetOptions::default()));
    assert_eq!(options("SET k 2 IFEQ NX").unwrap().condition, Condition::ByValue);
    assert_eq!(options("set k v nx\0j ex\0j 7").unwrap().expiry, Expiry::In(7000));
    assert_eq!(options("SET k v IFEQ"), None);
    assert!(!CommandBuf::from_line("XREAD STREAMS BLOCK 0").command().may_block());
    assert!(CommandBuf::from_line("XREAD BLOCK\0x 0 STREAMS s 0").command().may_block());
}

#[test]
fn a_write_that_failed_or_changed_nothing_is_no_change() {
    for (line, reply) in [
        ("HSET k f v", "-WRONGTYPE no¶"),
        ("SET k v NX", "_¶"),
        ("SET k v NX GET", "$1¶x¶"),
        ("SADD k m", ":0¶"),
        ("ZADD k XX CH 1 m", ":0¶"),
        ("BITFIELD k GET u8 0", "*1¶:0¶"),
        ("BLPOP k 1", "*-1¶"),
        ("RENAMENX a b", ":0¶"),
        ("EVALSHA 00 1 k", "-NOSCRIPT No matching script.¶"),
    ] {
        assert_eq!(changes(line, reply), [], "{line}");
    }
}

#[test]
fn a_change_names_the_key_that_was_written() {
    for (line, reply, change) in [
        ("ZADD k 1 m", ":0¶", Change::Updated),
        ("BLPOP a k 1", "*2¶$1¶k¶$1¶v¶", Change::Updated),
        ("BITOP AND k a b", ":1¶", Change::Replaced),
        ("SET k v EX 1", "+OK¶", Change::Settled),
        ("PERSIST k", ":0¶", Change::Settled),
        ("COPY a k DB 2", ":1¶", Change::Received { db: Some(2), source_remains: true }),
        ("EVAL body 1 k", "-ERR late failure¶", Change::Unclear),
    ] {
        assert_eq!(changes(line, reply), [("k".to_owned(), change)], "{line}");
    }
}
