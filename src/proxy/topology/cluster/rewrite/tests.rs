use super::{Format::*, *};

const PLAIN: View =
    View { server_host: "seed", server_tls: false, proxy_host: "proxy", proxy_tls: false };

/// Frames from words: one that starts with a type byte stands as it is, and others are bulk strings.
fn frames(words: &str) -> String {
    let frame = |word: &str| match word {
        "''" => "$0\r\n\r\n".to_owned(),
        _ if word.starts_with(['*', '%', ':', '_', '$']) && !word.starts_with("::") => {
            format!("{word}\r\n")
        }
        _ => format!("${}\r\n{word}\r\n", word.len()),
    };
    words.split_whitespace().map(frame).collect()
}

/// The nodes that the reply names, and the reply with ports from 1 up.
fn translate(view: &View, format: Format, reply: &str) -> (String, String) {
    let nodes = view.read(format, reply.as_bytes()).unwrap().nodes;
    let ports: Vec<_> = (1..=nodes.len() as u16).collect();
    let nodes = nodes.iter().flat_map(|listed| [Some(&listed.node), listed.by_name.as_ref()]);
    let nodes: Vec<_> = nodes.flatten().map(|node| node.address().to_string()).collect();
    let rewritten = view.rewrite(format, reply.as_bytes(), &ports).unwrap();
    (nodes.join(" "), String::from_utf8(rewritten).unwrap())
}

#[test]
fn redirections() {
    for (reply, node, rewritten) in [
        ("-MOVED 3999 10.0.0.1:6381\r\n", "10.0.0.1:6381", "-MOVED 3999 proxy:1\r\n"),
        ("-ASK 1 fd00::2:7000\r\n", "[fd00::2]:7000", "-ASK 1 proxy:1\r\n"),
        ("-MOVED 1 :7000\r\n", "seed:7000", "-MOVED 1 proxy:1\r\n"),
        ("-REDIRECT [::1]:7000\r\n", "[::1]:7000", "-REDIRECT proxy:1\r\n"),
    ] {
        assert_eq!(translate(&PLAIN, Redirection, reply), (node.into(), rewritten.into()));
    }
}

#[test]
fn slots_with_every_kind_of_endpoint() {
    let reply = "*1 *7 :0 :9  *3 ::1 :7000 a  *4 name :7001 b %1 ip 10.0.0.2  *4 _ :7002 c *0
        *4 ? :7003 d *2 ip 10.0.0.4  *4 $-1 :7004 e *2 hostname name";
    let rewritten = "*1 *7 :0 :9  *3 proxy :1 a  *4 proxy :2 b %1 ip proxy  *4 proxy :3 c *0
        *4 proxy :4 d *2 ip proxy  *4 proxy :5 e *2 hostname proxy";
    let nodes = "[::1]:7000 name:7001 seed:7002 10.0.0.4:7003 seed:7004";
    assert_eq!(translate(&PLAIN, Slots, &frames(reply)), (nodes.into(), frames(rewritten)));
}

#[test]
fn shards_show_the_ports_of_the_proxy_whichever_side_has_tls() {
    let shard = |node: &str| frames(&format!("*1 %2 slots *2 :0 :9 nodes *1 {node}"));
    let both = shard("%6 id a port :7000 tls-port :8000 ip 10.0.0.1 endpoint name hostname ''");
    let plain = shard("%5 id a port :1 ip proxy endpoint proxy hostname ''");
    assert_eq!(translate(&PLAIN, Shards, &both), ("name:7000".into(), plain.clone()));
    let to_tls = View { server_tls: true, ..PLAIN };
    assert_eq!(translate(&to_tls, Shards, &both), ("name:8000".into(), plain));

    let from_tls = View { proxy_tls: true, ..PLAIN };
    let rewritten = shard("*8 id a port :1 tls-port :1 endpoint proxy");
    let reply = shard("*6 id a port :7000 endpoint ''");
    assert_eq!(translate(&from_tls, Shards, &reply), ("seed:7000".into(), rewritten));
}

#[test]
fn node_lines_as_bulk_and_verbatim_strings() {
    let lines = "a :7000@17000 myself,master - 0 0 1 connected 0-9 [5->-b]\n\
        b fd00::2:7001@17001,name,tls-port=8001 slave a 0 0 1 connected\n\
        c :0@0 master,noaddr - 0 0 2 disconnected\n";
    let rewritten = "a proxy:1@17000 myself,master - 0 0 1 connected 0-9 [5->-b]\n\
        b proxy:2@17001,proxy slave a 0 0 1 connected\n\
        c :0@0 master,noaddr - 0 0 2 disconnected\n";
    let nodes = "seed:7000 [fd00::2]:7001 name:7001";
    for (format, lead, label) in [(Nodes, "$", ""), (Nodes, "=", "txt:"), (Replicas, "*1\r\n$", "")]
    {
        let frame = |text: &str| format!("{lead}{}\r\n{label}{text}\r\n", label.len() + text.len());
        assert_eq!(translate(&PLAIN, format, &frame(lines)), (nodes.into(), frame(rewritten)));
    }
}

#[test]
fn a_node_without_slots_does_not_speak_for_the_cluster() {
    let scope = |line: &str| {
        PLAIN.read(Nodes, format!("${}\r\n{line}\r\n", line.len()).as_bytes()).unwrap().scope
    };
    assert_eq!(scope("a :7000@17000 myself,master - 0 0 1 connected\n"), Scope::Part);
    assert_eq!(scope("a :7000@17000 myself,master - 0 0 1 connected 5\n"), Scope::Cluster);
}

#[test]
fn what_cannot_be_read_is_not_passed_on() {
    for (format, reply) in [
        (Redirection, "-MOVED\r\n".into()),
        (Redirection, "-MOVED 1 host:70000\r\n".into()),
        (Redirection, "-MOVED 1 ?:7000\r\n".into()),
        (Redirection, "-MOVED 1 \x1b[2J:7000\r\n".into()),
        (Slots, frames("*1 *3 :0 :9 *1 host")),
        (Shards, frames("*1 *2 nodes *1 :1")),
        (Nodes, frames("junk")),
        (Replicas, frames(":1")),
    ] {
        assert!(PLAIN.read(format, reply.as_bytes()).is_none(), "{reply}");
    }
}
