//! Chooses which arguments of a command that changes the server may be recorded.
//!
//! An argument is written only if it has the form that its position allows. Anything else becomes
//! `?`, so a password stays out of the log even when it is in the wrong place, is quoted together
//! with other arguments, or belongs to a setting that is new.

use std::net::{IpAddr, SocketAddr};

use crate::{
    command::{self, Keys, Spec},
    guard::shape,
    session::Exchange,
};

const HIDDEN: &str = "?";

/// Settings whose values are no secret. A name that ends in `-` stands for all that begin with it.
const PLAIN_SETTINGS: &str = "aclfile acl-pubsub-default acllog-max-len active-defrag- \
    active-expire-effort activedefrag activerehashing aof- appenddirname appendfilename appendfsync \
    appendonly auto-aof-rewrite- bind bind-source-addr busy-reply-threshold \
    client-output-buffer-limit client-query-buffer-limit cluster-allow- cluster-announce- \
    cluster-enabled cluster-migration-barrier cluster-node-timeout cluster-replica- \
    cluster-require-full-coverage commandlog- databases dbfilename dir dynamic-hz enable-debug-command \
    enable-module-command enable-protected-configs hash-max- hide-user-data-from-log \
    hll-sparse-max-bytes hz io-threads jemalloc-bg-thread latency- lazyfree- lfu- list-compress-depth \
    list-max- logfile loglevel lua-time-limit masteruser maxclients maxmemory maxmemory- min-replicas- \
    min-slaves- no-appendfsync-on-rewrite notify-keyspace-events oom-score-adj port primaryuser \
    protected-mode proto-max-bulk-len rdb-del-sync-files rdb-save-incremental-fsync rdbchecksum \
    rdbcompression repl-backlog- repl-disable-tcp-nodelay repl-diskless- repl-ping- repl-timeout \
    replica-announce- replica-ignore- replica-lazy-flush replica-priority replica-read-only \
    replica-serve-stale-data sanitize-dump-payload save set-max- shutdown- slave-priority \
    slave-read-only slave-serve-stale-data slowlog- stop-writes-on-bgsave-error stream-node-max- \
    tcp-backlog tcp-keepalive timeout tls-auth-clients tls-ca-cert-dir tls-ca-cert-file tls-cert-file \
    tls-ciphers tls-ciphersuites tls-cluster tls-key-file tls-port tls-protocols tls-replication \
    tracking-table-max-keys unixsocket unixsocketperm zset-max-";

/// Settings whose names are recorded, and whose values never are.
const SECRET_SETTINGS: &str =
    "masterauth primaryauth requirepass tls-client-key-file-pass tls-key-file-pass";

/// Settings whose value is a path or a name, and so cannot be checked against a list.
const NAMING_SETTINGS: &str = "aclfile appenddirname appendfilename dbfilename dir logfile masteruser \
    primaryuser tls-ca-cert-dir tls-ca-cert-file tls-cert-file tls-key-file unixsocket";

const SETTING_KEYWORDS: &str = "* allchannels allkeys-lfu allkeys-lru allkeys-random always debug \
    default everysec force local no noeviction normal nosave nothing notice now optional pubsub \
    replica resetchannels save slave tlsv1.2 tlsv1.3 verbose volatile-lfu volatile-lru \
    volatile-random volatile-ttl warning yes";

const ACL_KEYWORDS: &str = "allchannels allcommands allkeys clearselectors nocommands nopass off on \
    reset resetchannels resetkeys resetpass sanitize-payload skip-sanitize-payload";

const ACL_CATEGORIES: &str = "admin all bitmap blocking connection dangerous fast geo hash hyperloglog \
    keyspace list pubsub read scripting set slow sortedset stream string transaction write";

/// Options of the commands that take only keywords, numbers and addresses.
const OPTIONS: &str = "abort addr all async force hard id laddr master maxage no normal nosave now one \
    pubsub replica save skipme soft sync takeover timeout to type user write yes";

/// Whether the command's record has `args`.
#[inline]
pub fn are_recorded(spec: &Spec) -> bool {
    spec.keys == Keys::None
        && (takes_no_secret(spec)
            || matches!(
                spec.name,
                "CONFIG SET"
                    | "ACL SETUSER"
                    | "ACL DELUSER"
                    | "MODULE LOAD"
                    | "MODULE LOADEX"
                    | "MODULE UNLOAD"
            ))
}

/// The session keeps only the start of each argument of a long request, apart from its keys.
pub fn may_be_cut(exchange: &Exchange, argument: &[u8]) -> bool {
    const CUT_LENGTH: usize = 64;
    argument.len() == CUT_LENGTH && exchange.size > exchange.command.bytes().len()
}

/// The arguments after the command's name, as they may be recorded.
pub fn allowed(exchange: &Exchange, key_shapes: bool) -> Vec<String> {
    let command = &exchange.command;
    let text = |word: &[u8]| match String::from_utf8_lossy(word) {
        text if may_be_cut(exchange, word) => format!("{text}..."),
        text => text.into_owned(),
    };
    let words: Vec<String> =
        command.args().skip(command.name().split(' ').count()).map(text).collect();
    // A word that Redis has accepted as a setting's or a command's name is not a password.
    let accepted = exchange.reply.is_some_and(|reply| !reply.is_error());
    let rejected = exchange.reply.is_some_and(|reply| reply.error_code() == Some(b"ERR"));
    let keep =
        |word: &String, is_allowed: bool| if is_allowed { word.clone() } else { HIDDEN.into() };
    match command.name() {
        "CONFIG SET" => settings(&words, accepted, rejected),
        "ACL SETUSER" => {
            let user = words.iter().take(1).map(|user| keep(user, is_user_name(user)));
            user.chain(words.iter().skip(1).map(|rule| acl_rules(rule, accepted, key_shapes)))
                .collect()
        }
        "ACL DELUSER" => words.iter().map(|user| keep(user, is_user_name(user))).collect(),
        // Any further arguments go to the module, and may be secret.
        "MODULE LOAD" | "MODULE LOADEX" | "MODULE UNLOAD" => words
            .iter()
            .enumerate()
            .map(|(at, word)| keep(word, at == 0 && is_path(word)))
            .collect(),
        name => {
            let is_allowed =
                |at: usize| is_in(OPTIONS, &words[at]) || is_operand(name, &words, at, rejected);
            words.iter().enumerate().map(|(at, word)| keep(word, is_allowed(at))).collect()
        }
    }
}

/// The commands that take only keywords, numbers and addresses.
fn takes_no_secret(spec: &Spec) -> bool {
    matches!(
        spec.name,
        "REPLICAOF"
            | "SLAVEOF"
            | "FAILOVER"
            | "SHUTDOWN"
            | "SWAPDB"
            | "CLIENT KILL"
            | "CLIENT PAUSE"
            | "CLUSTER MEET"
            | "CLUSTER FORGET"
            | "CLUSTER REPLICATE"
            | "CLUSTER RESET"
            | "CLUSTER FAILOVER"
    )
}

/// Whether the word is the number, address or name that the command takes at this position.
fn is_operand(command: &str, words: &[String], at: usize, rejected: bool) -> bool {
    let word = words[at].as_str();
    let follows = |options, distance| at >= distance && is_in(options, &words[at - distance]);
    let is_host = || {
        let has_port = words.get(at + 1).is_some_and(|port| port.parse::<u16>().is_ok());
        word.parse::<IpAddr>().is_ok() || (!rejected && has_port && is_made_of(word, "-_."))
    };
    match (command, at) {
        ("REPLICAOF" | "SLAVEOF" | "CLUSTER MEET", 0) => is_host(),
        ("REPLICAOF" | "SLAVEOF", 1) | ("CLUSTER MEET", 1 | 2) => word.parse::<u16>().is_ok(),
        ("SWAPDB", 0 | 1) | ("CLIENT PAUSE", 0) => is_number(word),
        ("CLUSTER FORGET" | "CLUSTER REPLICATE", 0) => {
            hex::decode(word).is_ok_and(|id| id.len() == 20)
        }
        ("FAILOVER", _) if follows("to", 1) => is_host(),
        ("FAILOVER", _) => (follows("to", 2) || follows("timeout", 1)) && is_number(word),
        ("CLIENT KILL", _) if follows("user", 1) => !rejected && is_user_name(word),
        ("CLIENT KILL", _) if follows("id maxage", 1) => is_number(word),
        ("CLIENT KILL", _) => word.parse::<SocketAddr>().is_ok(),
        _ => false,
    }
}

fn settings(words: &[String], accepted: bool, rejected: bool) -> Vec<String> {
    let pairs = words.chunks(2).flat_map(|pair| {
        let (name, value) = (&pair[0], pair.get(1).map_or("", String::as_str));
        let is_name = is_made_of(name, "-_.");
        let is_plain = is_name && is_in(PLAIN_SETTINGS, name);
        let shows_name = is_plain || (is_name && accepted) || is_in(SECRET_SETTINGS, name);
        // A word that Redis has not accepted may have been meant for another setting.
        let takes_any_word = accepted || (!rejected && is_in(NAMING_SETTINGS, name));
        let shows_value = is_plain
            && ((takes_any_word && is_path(value))
                || value.split_whitespace().all(is_setting_word));
        pair.iter().zip([shows_name, shows_value])
    });
    pairs.map(|(word, shown)| if shown { word.clone() } else { HIDDEN.into() }).collect()
}

/// A number, a size, an address or a keyword. Some settings, such as `save`, take several.
fn is_setting_word(word: &str) -> bool {
    let number = word.trim_end_matches(char::is_alphabetic);
    (is_number(number) && is_in(" b k kb m mb g gb", &word[number.len()..]))
        || word.trim_start_matches('-').parse::<IpAddr>().is_ok()
        || is_in(SETTING_KEYWORDS, word)
}

/// One argument of ACL SETUSER. A selector such as `(~app:* +get)` holds several rules.
fn acl_rules(word: &str, accepted: bool, key_shapes: bool) -> String {
    let Some(selector) = word.strip_prefix('(') else {
        return acl_rule(word, accepted, key_shapes);
    };
    let (rules, end) = selector.strip_suffix(')').map_or((selector, ""), |rules| (rules, ")"));
    let rules: Vec<_> =
        rules.split_whitespace().map(|rule| acl_rule(rule, accepted, key_shapes)).collect();
    format!("({}{end}", rules.join(" "))
}

fn acl_rule(rule: &str, accepted: bool, key_shapes: bool) -> String {
    let (sign, rest) = rule.split_at(rule.ceil_char_boundary(1));
    let is_known = || match rest.trim_end_matches(')') {
        name if let Some(category) = name.strip_prefix('@') => is_in(ACL_CATEGORIES, category),
        name => command::find(name).is_some(),
    };
    match (sign, rule.split_once('~').unwrap_or((sign, rest))) {
        // These add or remove a password or its hash.
        (">" | "<" | "#" | "!", _) => format!("{sign}{HIDDEN}"),
        _ if may_hold_password_rule(rule) => HIDDEN.into(),
        ("+" | "-", _) if accepted || is_known() => rule.into(),
        ("~" | "%", (access, pattern)) if access.is_empty() || is_in("%r %w %rw %wr", access) => {
            if key_shapes {
                format!("{access}~{}", shape(pattern.as_bytes()))
            } else {
                rule.into()
            }
        }
        ("&", _) => rule.into(),
        _ if is_in(ACL_KEYWORDS, rule.trim_end_matches(')')) => rule.into(),
        _ => HIDDEN.into(),
    }
}

/// Whether several rules may have been joined into this one.
fn may_hold_password_rule(rule: &str) -> bool {
    let is_hash = |text: &str| text.bytes().take_while(u8::is_ascii_hexdigit).count() >= 16;
    rule.contains(|c: char| c.is_whitespace() || c == '>' || c == '<')
        || rule.split(['#', '!']).skip(1).any(is_hash)
}

/// `app:read` and `ann@example.com` are names, but `app:password@host` is a login.
fn is_user_name(word: &str) -> bool {
    is_made_of(word, "-_.:") || is_made_of(word, "-_.@")
}

fn is_path(word: &str) -> bool {
    is_made_of(word, "-_./$")
}

fn is_made_of(word: &str, punctuation: &str) -> bool {
    word.chars().all(|c| c.is_alphanumeric() || punctuation.contains(c))
}

fn is_number(word: &str) -> bool {
    word.parse::<i64>().is_ok()
}

fn is_in(list: &str, word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    list.split(' ').any(|entry| entry == word || (entry.ends_with('-') && word.starts_with(entry)))
}
