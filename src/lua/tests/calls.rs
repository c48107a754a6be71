use super::{calls, checked, read, show, shown};

/// A script that calls FLUSHALL, and a twin that does not.
#[rustfmt::skip]
const TWINS: &[(&str, &str)] = &[
    ("redis.call('FLUSHALL')", "redis.call('GET', 'FLUSHALL')"),
    ("return redis.pcall(\"flushall\")", "return \"redis.pcall('flushall')\""),
    ("server.call('FLUSHALL')", "local server = {call = print} server.call('FLUSHALL')"),
    ("redis.call'FLUSHALL'", "-- redis.call'FLUSHALL'"),
    ("redis.call[==[\nFLUSHALL]==]", "--[==[ ]] redis.call'FLUSHALL' ]==]"),
    ("-- note\rredis.call('FLUSHALL')", "-- note redis.call('FLUSHALL')"),
    ("local s = '--' redis.call('FLUSHALL')", "local s = '\\' redis.call(\"FLUSHALL\") --'"),
    ("local rcall = redis.call rcall('FLUSHALL')", "local rcall = redis.log rcall('FLUSHALL')"),
    ("local r = redis r.call('FLUSHALL')", "local r = redis do local r = cjson r.call('FLUSHALL') end"),
    ("local c = redis.call do local c = print end c('FLUSHALL')", "local c = print do local c = redis.call end c('FLUSHALL')"),
    ("local redis = redis redis.call('FLUSHALL')", "local function f(redis) redis.call('FLUSHALL') end f({})"),
    ("local c if ARGV[1] then c = redis.call end c('FLUSHALL')", "local c = redis.call c = print c('FLUSHALL')"),
    ("local c local function f() c('FLUSHALL') end c = redis.call f()", "local function f() c('FLUSHALL') end local c = redis.call"),
    ("local a, b = print, redis.call b('FLUSHALL')", "local a, b = print, redis.call a('FLUSHALL')"),
    ("repeat local c = redis.call until c('FLUSHALL')", "repeat local c = redis.call until true c('FLUSHALL')"),
    ("redis['ca'..'ll']('FLUSHALL')", "redis['lo'..'g']('FLUSHALL')"),
    ("local k = 'call' redis[k]('FLUSHALL')", "local call = 'log' redis[call]('FLUSHALL')"),
    ("_G['redis'].call('FLUSHALL')", "_G['cjson'].call('FLUSHALL')"),
    ("rawget(_G, 'redis').call('FLUSHALL')", "rawget({}, 'redis').call('FLUSHALL')"),
    ("pcall(redis.call, 'FLUSHALL')", "pcall(redis.call, 'ECHO', 'FLUSHALL')"),
    ("pcall(pcall, redis.call, 'FLUSHALL')", "pcall(pcall, print, 'FLUSHALL')"),
    ("xpcall(function() redis.call('FLUSHALL') end, print)", "xpcall(function() error('FLUSHALL') end, print)"),
    ("xpcall(redis.call, print, 'FLUSHALL')", "xpcall(print, redis.call, 'FLUSHALL')"),
    ("redis.call('\\70LUSH\\065LL')", "redis.call('\\x46LUSHALL')"),
    ("redis.call('\\FLUSHALL')", "redis.call('\\fLUSHALL')"),
    ("redis.call('FLU' .. \"SH\" .. [[ALL]])", "redis.call('ECHO', 'FLUSH' .. 'ALL')"),
    ("local c = 'FLUSH' c = c .. 'ALL' redis.call(c)", "local c = 'FLUSHALL' c = 'PING' redis.call(c)"),
    ("redis.call(ARGV[1] == 'x' and 'FLUSHALL' or 'PING')", "redis.call(ARGV[1] == 'FLUSHALL' and 'TIME' or 'PING')"),
    ("redis.call(('llahsulf'):reverse())", "redis.call(('flushall'):reverse())"),
    ("local c = 'flushall' redis.call(c:upper())", "local c = 'flushall' redis.call('PING', c:upper())"),
    ("local function run(c) redis.call(c) end run('FLUSHALL')", "local function run(c) redis.call('GET', c) end run('FLUSHALL')"),
    ("local function run(_, ...) redis.call(...) end run(1, 'FLUSHALL')", "local function run(_, ...) redis.call(...) end run('FLUSHALL', 'PING')"),
    ("local function run(c) redis.call('FLUSH' .. c) end run('ALL')", "local function run(c) redis.call('GET' .. c) end run('DEL')"),
    ("local function run(...) redis.call(unpack({...})) end run('FLUSHALL')", "local function run(...) redis.call(unpack({...})) end run('GET', 'FLUSHALL')"),
    ("local function f() return redis.call end f()('FLUSHALL')", "local function f() return print, redis.call end f()('FLUSHALL')"),
    ("local db = {} function db:run(c) redis.call(c) end db:run('FLUSHALL')", "local db = {} function db:run(c) print(c) end db:run('FLUSHALL')"),
    ("local M = {} function M:run(c) redis.call(c) end setmetatable({}, {__index = M}):run('FLUSHALL')", "local M = {} function M:run(c) redis.call(c) end setmetatable({}, {__index = M}):log('FLUSHALL')"),
    ("local t = {go = redis.call, log = print} t.go('FLUSHALL')", "local t = {go = redis.call, log = print} t.log('FLUSHALL')"),
    ("local t = {wipe = 'FLUSHALL'} redis.call(t[ARGV[1]])", "local t = {FLUSHALL = 'PING'} redis.call(t[ARGV[1]])"),
    ("local q = {} table.insert(q, {'FLUSHALL'}) for _, c in ipairs(q) do redis.call(unpack(c)) end", "local c = {'SADD', 'k'} table.insert(c, 'FLUSHALL') redis.call(unpack(c))"),
    ("loadstring(\"redis.call('FLUSHALL')\")()", "loadstring(\"return 'FLUSHALL'\")()"),
    ("local goto, global = '\\.', '\0' redis.call('FLUSHALL')", "local goto = [[\0 redis.call('FLUSHALL')]]"),
];

#[test]
fn flushall_is_found_in_every_spelling_and_nowhere_else() {
    for (hazard, twin) in TWINS {
        assert!(calls(&checked(hazard), "FLUSHALL"), "missed: {hazard}");
        assert!(!calls(&checked(twin), "FLUSHALL"), "false alarm: {twin}");
    }
}

#[test]
fn words_are_traced_to_their_source() {
    let cases: &[(&str, &[&str])] = &[
        ("return KEYS[1]", &[]),
        ("redis.call('KEYS', ARGV[1])", &["KEYS ARGV[1]"]),
        ("redis.call(ARGV[10], KEYS[2])", &["ARGV[10] KEYS[2]"]),
        ("local c = string.upper(ARGV[1]) redis.call(c)", &["ARGV[1]"]),
        ("redis.call(unpack(ARGV))", &["ARGV[1] ARGV[2]"]),
        ("redis.call(unpack(ARGV, 3))", &["ARGV[3] ARGV[4]"]),
        ("redis.call(ARGV[1], unpack(KEYS))", &["ARGV[1] KEYS[1]"]),
        ("pcall(redis.call, unpack(ARGV, 2))", &["ARGV[2] ARGV[3]"]),
        ("local function run(...) redis.call(...) end run(unpack(ARGV))", &["ARGV[1] ARGV[2]"]),
        ("redis.call(ARGV[1] or 'GET', 'k')", &["ARGV[1] k", "GET k"]),
        ("redis.call(('Get'):lower(), 'a' .. KEYS[1])", &["get ?"]),
        ("redis.call(redis.call('GET', 'next'))", &["?", "GET next"]),
        ("for i = 1, #ARGV do redis.call(ARGV[i]) end", &["?"]),
        ("local function unused(c) redis.call(c) end", &["?"]),
        ("redis.call('PING') redis.call('TIME') redis.call('PING')", &["PING", "TIME"]),
    ];
    for (script, expected) in cases {
        assert_eq!(shown(&checked(script)), *expected, "{script}");
    }
}

#[test]
#[rustfmt::skip]
fn deleted_keys_are_traced_to_the_pattern_that_listed_them() {
    let scan = |options| format!(
        "local c = '0' repeat local r = redis.call('SCAN', c{options}) c = r[1] \
         for _, k in ipairs(r[2]) do redis.call('UNLINK', k) end until c == '0'"
    );
    let cases: &[(&str, &[&str])] = &[
        ("return redis.call('del', unpack(redis.call('keys', '*')))", &["*"]),
        ("for _, k in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', k) end", &["ARGV[1]"]),
        ("local t = redis.call('KEYS', KEYS[1]) for i = 1, #t, 5000 do redis.call('DEL', unpack(t, i, math.min(i + 4999, #t))) end", &["KEYS[1]"]),
        ("local t = redis.call('KEYS', 'a:*') for i = 1, #t do redis.pcall('UNLINK', t[i]) end", &["a:*"]),
        ("local b = {} for _, k in pairs(redis.call('KEYS', '*')) do table.insert(b, k) end redis.call('DEL', unpack(b))", &["*"]),
        ("local b = {} for _, k in pairs(redis.call('KEYS', '*')) do b[#b + 1] = k end redis.call('DEL', unpack(b))", &["*"]),
        ("local function run(...) return redis.call(...) end for _, k in ipairs(run('KEYS', ARGV[1] .. '*')) do run('DEL', k) end", &["ARGV[1]..*"]),
        (&scan(""), &["*"]),
        (&scan(", 'COUNT', 100, 'match', ARGV[2]"), &["ARGV[2]"]),
        ("local r = redis.call('SCAN', ARGV[1]) redis.call('DEL', unpack(r[2])) return r[1]", &["10 of *"]),
        ("local r = redis.call('SCAN', ARGV[1], 'MATCH', 'a:' .. ARGV[2] .. '*', 'COUNT', 500) redis.call('DEL', unpack(r[2]))", &["500 of a:..ARGV[2]..*"]),
        ("local c = 0 for i = 1, 9 do local r = redis.call('SCAN', c) c = r[1] redis.call('DEL', unpack(r[2])) end", &["? of *"]),
        ("redis.call('DEL', KEYS[1]) return redis.call('KEYS', '*')", &[]),
        ("for _, k in ipairs(redis.call('KEYS', '*')) do redis.call('TTL', k) end", &[]),
        ("redis.call('DEL', unpack(redis.call('SMEMBERS', KEYS[1])))", &[]),
    ];
    for (script, expected) in cases {
        let patterns = checked(script).key_uses.into_iter().filter_map(|it| match it.keys {
            crate::lua::KeySource::Matching(pattern) => Some(show(&pattern)),
            crate::lua::KeySource::ScanPage { pattern, count } => Some(format!("{} of {}", show(&count), show(&pattern))),
            _ => None,
        });
        assert_eq!(patterns.collect::<Vec<_>>(), *expected, "{script}");
    }
}

#[test]
fn a_wrapped_call_keeps_its_own_line_and_argument() {
    let analysis = checked(
        "local function run(command, ...) return redis.call(command, ...) end
         local function logged(...) return run(...) end
         run('CLUSTER', 'INFO') --[[ two
         lines ]] logged('GET', 'FLUSHSLOT')
         run('PING')",
    );
    assert_eq!(shown(&analysis), ["CLUSTER INFO", "GET FLUSHSLOT", "PING"]);
    assert_eq!(analysis.calls.iter().map(|call| call.line).collect::<Vec<_>>(), [3, 4, 5]);
}

#[test]
fn code_built_at_run_time_is_unchecked() {
    for script in
        ["loadstring(ARGV[1])()", "load(function() end)", "pcall(loadstring, 'return ' .. ARGV[1])"]
    {
        assert_eq!(
            read(script).unchecked,
            Some("it runs code that it builds at run time"),
            "{script}"
        );
    }
}

#[test]
fn calls_are_found_beside_a_syntax_error() {
    for mistake in ["x = = 1", "end", "if x then", "local y = 1 +* 2", "@"] {
        let analysis = read(format!("local rcall = redis.call\n{mistake}\nrcall('FLUSHALL')"));
        assert!(calls(&analysis, "FLUSHALL"), "{mistake}");
        assert_eq!(analysis.unchecked, Some("it has a syntax error"));
    }
}
