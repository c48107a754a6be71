//! Endpoints, services, exceptions and the policy's hash.

use respguard::config::{Config, Overrides, Source, Topology, parse_listen};
use secrecy::ExposeSecret;

use super::load;

const TWO: &str = "[[endpoint]]\nname = 'a'\nlisten = 7001\nupstream = 7002\n\
    [[endpoint]]\nname = 'b-2'\nlisten = 7003\nupstream = 7004\n";

#[test]
fn mistakes_are_named_with_their_fix() {
    let allow = |rest: &str| format!("[[allow]]\nrule = 'flush'\nreason = 'x'\n{rest}");
    for (text, expected) in [
        (allow("key = 'lock:thumb:{id}'"), r#"write "lock:thumb:*""#),
        (allow("until = 2027-01-02"), "write 2027-01-02T15:00:00Z"),
        (allow("until = 2027-01-02T15:00:00"), "a time zone"),
        (allow("keep_rewrite = true"), "`flush` has no rewrite to keep"),
        (allow("endpoint = 'a'"), "the file has no [[endpoint]]"),
        ("[[service]]\nname = 'x'".into(), "has no condition"),
        ("[[service]]\nname = 'x'\nclient = 'x'\nmode = 'observe'".into(), "add `user` or `addr`"),
        ("[[endpoint]]\nname = 'a'\nlisten = 7001".into(), "`upstream` is missing"),
        (TWO.replace("b-2", "a"), "the same name"),
        (TWO.replace("7003", "7001"), "another endpoint listens on"),
        (TWO.replace("7004", "7001"), "the proxy itself"),
        (format!("{TWO}[tls]\ncert = 'c'\nkey = 'k'"), "move it into each [[endpoint]]"),
        (TWO.replace("upstream", "cluster = {}\nupstream"), "its own range of `ports`"),
    ] {
        let error = with(Overrides::default(), &text).unwrap_err();
        assert!(error.contains(expected), "{text}\n{error}");
    }
    load(&allow(r"key = 'lock:{id\}'"));
}

#[test]
fn an_address_flag_must_say_which_endpoint_it_is_for() {
    let listen = Overrides { listen: parse_listen("7009").ok(), ..Overrides::default() };
    let error = with(listen.clone(), TWO).unwrap_err();
    assert!(error.contains("127.0.0.1:7001") && error.contains("--endpoint"), "{error}");
    let chosen = with(Overrides { endpoint: Some("b-2".into()), ..listen }, TWO).unwrap();
    let [only] = &chosen.server.endpoints[..] else { panic!("not one endpoint") };
    assert_eq!(
        format!("{} {}", only.listen, only.upstream.address),
        "127.0.0.1:7009 127.0.0.1:7004"
    );
    assert_eq!(load(&format!("upstream = 7000\n{TWO}")).server.endpoints.len(), 3);
}

#[test]
fn a_password_variable_goes_to_one_endpoint() {
    let text = TWO.replace("upstream =", "sentinel.primary = 'm'\nsentinel.sentinels =");
    let passwords = |variable: &str| {
        let passwords = vec![(variable.to_owned(), "word".into())];
        let config = with(Overrides { passwords, ..Overrides::default() }, &text).unwrap();
        Vec::from_iter(config.server.endpoints.iter().map(|endpoint| {
            let Topology::Sentinel(sentinel) = &endpoint.topology else { panic!("no Sentinel") };
            sentinel.login.as_ref().is_some_and(|login| login.password.expose_secret() == b"word")
        }))
    };
    assert_eq!(passwords("RESPGUARD_SENTINEL_PASSWORD"), [true, false]);
    assert_eq!(passwords("RESPGUARD_SENTINEL_PASSWORD_B_2"), [false, true]);
}

#[test]
fn the_hash_follows_the_policy_and_not_its_spelling() {
    let ttls = ["[[ttl]]\nprefix = 'a:'\nttl = '1m'\n", "[[ttl]]\nprefix = 'b:'\nttl = '1h'\n"];
    let plain = load(&ttls.concat()).policy.hash;
    let respelt = "# A comment\r\nworkers = 3\r\nmode = \"Enforce\"\r\n[rules.flush]\r\naction = 'block'\r\n\
        [[ttl]]\r\nttl = 3600\r\nprefix = 'b:'\r\n[[ttl]]\r\nprefix = 'a:'\r\nttl = '60s'\r\n";
    assert_eq!(load(respelt).policy.hash, plain);
    let sidecar = Overrides { service: Some("x".into()), ..Overrides::default() };
    assert_eq!(with(sidecar, &ttls.concat()).unwrap().policy.hash, plain);
    for change in [
        "jitter = '1s'",
        "grace = '1s'",
        "[rules.big-reply]\nmax_size = '9mb'",
        "[[allow]]\nrule = 'keys'\nreason = 'x'",
        "[[service]]\nname = 'x'\nuser = 'x'",
    ] {
        assert_ne!(load(&(ttls.concat() + change)).policy.hash, plain, "{change}");
    }
}

#[test]
fn default_buffers_fit_the_memory_limit() {
    let buffers = |memory: u64, text| {
        let overrides = Overrides { memory_limit: Some(memory), ..Overrides::default() };
        let limits = with(overrides, text).unwrap().server.limits;
        (limits.total_buffer >> 20, limits.session.client_buffer >> 20)
    };
    assert_eq!(buffers(256 << 20, ""), (128, 64));
    assert_eq!(buffers(256 << 20, "[limits]\ntotal_buffer = '200mb'"), (200, 64));
    assert_eq!(buffers(i64::MAX as u64, ""), (4096, 2048));
}

fn with(overrides: Overrides, text: &str) -> Result<Config, String> {
    Source { file: None, overrides }.parse(text).map_err(|error| error.to_string())
}
