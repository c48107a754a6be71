use crate::support::*;

const READ_ONLY: &str = "[[rule]]\nid = 'ours'\naction = 'block'\ncommand = 'DEL'\nmessage = 'No.'";

#[test]
fn a_rules_mode_overrides_the_files_and_the_services_but_not_the_flag() {
    needs_all_rights();
    let server = Server::start(&[]);
    for (others, own, flags, is_refused) in [
        ("observe", "enforce", &[][..], true),
        ("enforce", "observe", &[], false),
        ("enforce", "enforce", &["--observe"], false),
        ("enforce", "observe", &["--observe=false"], false),
    ] {
        let config = format!(
            "mode = '{others}'\n[[service]]\nname = 'app'\naddr = '127.0.0.1'\nmode = '{others}'\n\
             [rules.flush]\nmode = '{own}'\n{READ_ONLY}\nmode = '{own}'\n"
        );
        let proxy = Proxy::start(&server, &config, flags);
        for (line, rule) in [("FLUSHALL", "flush"), ("DEL k", "ours")] {
            assert_eq!(proxy.call(line).starts_with("-NOPERM"), is_refused, "{config} {flags:?}");
            assert_eq!(proxy.finding(rule).contains("would block"), !is_refused);
        }
    }
}

#[test]
fn ttls_and_the_keys_rewrite_follow_their_own_rules_mode() {
    needs_all_rights();
    for (others, own, acts) in [("observe", "enforce", true), ("enforce", "observe", false)] {
        let (server, proxy) = start(&format!(
            "mode = '{others}'\n[rules.keys]\nmode = '{own}'\n[rules.missing-ttl]\nmode = '{own}'\n\
             [[ttl]]\nprefix = 'cache:'\nttl = '5m'\n"
        ));
        let mut client = proxy.connect();
        client.pipeline(&["SET cache:a 1", "HSET cache:b field 1"]);
        assert_eq!(client.call("KEYS cache:a"), "*1¶$7¶cache:a¶");
        assert_eq!(client.pipeline(&["MULTI", "KEYS none", "EXEC"])[2], "*1¶*0¶");
        let has_ttl = ["cache:a", "cache:b"].map(|key| client.integer(&format!("TTL {key}")) > 0);
        assert_eq!((has_ttl, server.calls("scan") > 0), ([acts; 2], acts), "{own}");
    }
}

#[test]
fn the_header_names_a_rule_that_acts_while_all_else_is_observed() {
    let (_server, proxy) = start_with_http("mode = 'observe'\n[rules.flush]\nmode = 'enforce'");
    assert!(proxy.get("/").contains(">Observing, but enforcing the rule flush<"));
}
