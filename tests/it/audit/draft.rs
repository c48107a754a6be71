//! Which of a command's keys `report --config` names.

use super::*;

#[test]
fn a_change_names_the_key_that_the_draft_acts_on() {
    let rule = |id: &str, condition: &str| {
        format!("[[rule]]\nid = '{id}'\naction = 'block'\nmessage = 'No.'\n{condition}\n")
    };
    let draft = format!(
        "[[ttl]]\nprefix = 'page:'\nttl = '5m'\n{}{}",
        rule("orders", "key = 'order:*'"),
        rule("names", "command = 'MGET'\nkey_must_match = 'user:*'"),
    );
    for keys in ["full", "shape"] {
        let (_server, mut proxy) =
            start(&format!("{AUDIT}keys = '{keys}'\n{}", rule("old", "key = 'old:*'")));
        proxy.connect().pipeline(&[
            "MSET user:1 a page:1 b",
            "RENAME page:1 page:copy",
            "DEL user:2 order:1",
            "MGET user:1 stray:1",
            "UNLINK user:1 user:2 old:1",
            "TOUCH a:1 b:1 c:1 old:1",
        ]);
        proxy.stop(Signal::TERM);
        fs::write(proxy.path("draft.toml"), &draft).unwrap();

        let changes = search(&proxy, &["--config", "draft.toml"])["draft"]["changes"].take();
        let changes = changes.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
        assert_eq!(
            Vec::from_iter(changes.map(|name| name.split_once(" by ").unwrap().0)),
            [
                "allowed → blocked[names]: MGET stray:{id}",
                "allowed → blocked[orders]: DEL order:{id}",
                "allowed → rewritten[missing-ttl]: MSET page:{id}",
                "allowed → rewritten[missing-ttl]: RENAME page:copy",
                "blocked[old] → allowed: TOUCH a:{id} b:{id} c:{id} ...",
                "blocked[old] → allowed: UNLINK user:{id} old:{id}",
            ],
            "{keys}"
        );
    }
}
