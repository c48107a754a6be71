use super::super::Loop;
use super::super::LoopKind::{self, Drain, Endless, FullScan, HugeCount, Paging, WholeCollection};
use super::checked;

#[test]
#[rustfmt::skip]
fn endless_loops() {
    twins(Endless, &[
        ("while true do end", "while true do break end"),
        ("while 1 do redis.call('INCR', 'n') end", "while 1 do if redis.call('INCR', 'n') > 9 then return end end"),
        ("repeat until false", "repeat until true"),
        ("while not nil do end", "while nil do end"),
        ("while 1 < 2 do end", "while 1 > 2 do end"),
        ("while true do for i = 1, 3 do break end end", "while true do for i = 1, 3 do return end end"),
        ("while true do local f = function() return end end", "while true do local f = function() end return end"),
        ("local go = true while go do end", "local go = true while go do go = math.random() < 0.5 end"),
        ("local go = true local function f() end while go do f() end", "local go = true local function f() go = false end while go do f() end"),
        ("local i = 0 while i < 10 do local j = i + 1 end", "local i = 0 while i < 10 do i = i + 1 end"),
        ("local function f() end while true do f() end", "local function f() error('done') end while true do f() end"),
        ("local v = redis.call('GET', 'k') while v do end", "local t = {1} while t[1] do table.remove(t) end"),
        ("while ARGV[1] do end", "while ARGV[1] do table.remove(ARGV, 1) end"),
        ("while redis.call('EXISTS', KEYS[1]) == 1 do end", "while redis.call('GET', KEYS[1]) ~= '9' do redis.call('INCR', KEYS[1]) end"),
        ("for i = 1, 1, 0 do end", "for i = 1, 1, 1 do end"),
    ]);
}

#[test]
#[rustfmt::skip]
fn draining_loops() {
    twins(Drain, &[
        ("while redis.call('LPOP', KEYS[1]) do end",
         "local n = 0 while n < 100 and redis.call('LPOP', KEYS[1]) do n = n + 1 end"),
        ("local n = 0 while true do local id = redis.call('lpop', 'q') if id == false then break end n = n + 1 end",
         "local n = 0 while true do local id = redis.call('lpop', 'q') if id == false or n >= 50 then break end n = n + 1 end"),
        ("local v = redis.call('SPOP', 's') while v do v = redis.call('SPOP', 's') end",
         "for i = 1, tonumber(ARGV[1]) do if not redis.call('SPOP', 's') then break end end"),
        ("repeat local v = redis.call('RPOPLPUSH', 'a', 'b') until not v",
         "local out = {} repeat local v = redis.call('RPOP', 'a') out[#out + 1] = v until not v or #out >= 10"),
        ("while redis.call('LLEN', 'q') > 0 do redis.call('RPOP', 'q') end",
         "while redis.call('LLEN', 'q') > tonumber(ARGV[1]) do redis.call('RPOP', 'q') end"),
        ("while 0 ~= redis.call('ZCARD', 'z') do redis.call('ZREMRANGEBYRANK', 'z', 0, 99) end",
         "while redis.call('ZCARD', 'on') < 5 do if #redis.call('ZPOPMIN', 'z') == 0 then break end end"),
        ("while redis.call('EXISTS', 's') == 1 do redis.call('SPOP', 's', 10) end",
         "local i = 0 while redis.call('EXISTS', 's' .. i) == 1 do i = i + 1 end"),
        ("repeat local ids = redis.call('ZRANGE', 'z', 0, 99) redis.call('ZREM', 'z', unpack(ids)) until #ids < 100",
         "local left = 9 repeat local ids = redis.call('ZRANGE', 'z', 0, 99) redis.call('ZREM', 'z', unpack(ids)) left = left - 1 until #ids < 100 or left == 0"),
        ("while true do local id = redis.call('LPOP', 'q') if id then redis.call('DEL', id) else return end end",
         "while true do local id = redis.call('LPOP', 'q') if not id then return elseif redis.call('EXISTS', id) == 1 then return id end end"),
        ("local more = true while more do if not redis.call('LPOP', 'q') then more = false end end",
         "local more = true while more do redis.call('LPOP', 'q') more = false end"),
        ("local function take() return redis.call('LPOP', 'q') end while take() do end",
         "local function take() return redis.call('LPOP', 'q') end while take() do if redis.call('INCR', 'n') == 9 then break end end"),
        ("local function run(...) return redis.call(...) end run('INCR', 'n') while run('LPOP', 'q') do end",
         "local function run(...) return redis.call(...) end run('LPOP', 'q') local k = 'a' while k do k = run('HGET', k, 'parent') end"),
        ("local function drop() redis.call('LTRIM', 'q', 100, -1) end while next(redis.call('LRANGE', 'q', 0, 99)) do drop() end",
         "local n = redis.call('LLEN', 'q') % 10 while n > 0 do redis.call('LPOP', 'q') n = n - 1 end"),
        ("while true do local v = redis.call('LPOP', 'q') if not v then break end if v == '' then error('bad') end end",
         "local n = 0 while redis.call('LPOP', 'q') do n = n + 1 assert(n < 1000) end"),
        ("local n = 0 while n < 1e9 and redis.call('LPOP', 'q') do n = n + 1 end",
         "local stop = redis.call('TIME')[1] + 1 while redis.call('LPOP', 'q') do if redis.call('TIME')[1] > stop then break end end"),
    ]);
}

#[test]
#[rustfmt::skip]
fn full_scans() {
    twins(FullScan, &[
        ("local c = '0' repeat local r = redis.call('SCAN', c) c = r[1] until c == '0'",
         "local c, n = '0', 0 repeat local r = redis.call('SCAN', c) c = r[1] n = n + 1 until c == '0' or n >= 10"),
        ("local c = 0 repeat c = tonumber(redis.call('HSCAN', KEYS[1], c)[1]) until c == 0",
         "return redis.call('HSCAN', KEYS[1], ARGV[1])"),
        ("local c while c ~= '0' do local keys c, keys = unpack(redis.call('SCAN', c or 0)) end",
         "local c = '0' for i = 1, 5 do c = redis.call('SCAN', c)[1] if c == '0' then break end end"),
        ("local c, done = ARGV[1], false while not done do c = redis.call('SCAN', c)[1] if c == '0' then done = true end end",
         "local c, done, out = ARGV[1], false, {} while not done do c = redis.call('SCAN', c)[1] out[#out + 1] = c if c == '0' or #out > 99 then done = true end end"),
        ("local c = '0' repeat c = redis.call('SSCAN', 's', c)[1] local done = c == '0' until done",
         "local c = '0' repeat c = redis.call('SSCAN', 's', c)[1] local done = true until done"),
        ("local c = '0' while true do local r = redis.call('SCAN', c) c = r[1] if #r[2] > 0 then return 1 end if c == '0' then return 0 end end",
         "local c, left = '0', ARGV[1] + 0 while left > 0 do c = redis.call('SCAN', c)[1] left = left - 1 if c == '0' then break end end"),
    ]);
}

#[test]
#[rustfmt::skip]
fn paging_loops() {
    twins(Paging, &[
        ("local at = 0 while true do local page = redis.call('ZRANGE', KEYS[1], at, at + 49) if #page == 0 then break end at = at + 50 end",
         "local at = 0 while at < 500 do local page = redis.call('ZRANGE', KEYS[1], at, at + 49) if #page == 0 then break end at = at + 50 end"),
        ("local at = 0 while true do local page = redis.call('ZRANGE', 'z', at, at + 49) if #page == 0 then return end \
          for _, job in ipairs(page) do if string.find(job, ARGV[1]) then return job end end at = at + 50 end",
         "for n = 0, 9 do local page = redis.call('ZRANGE', 'z', n * 50, n * 50 + 49) if #page == 0 then return end end"),
        ("local at = 0 repeat local page = redis.call('ZRANGEBYSCORE', 'z', '-inf', '+inf', 'LIMIT', at, 99) at = at + #page until #page < 99",
         "local at = 0 repeat local page = redis.call('ZRANGEBYSCORE', 'z', '-inf', '+inf', 'LIMIT', at, 99) at = at + #page until #page < 99 or at >= 999"),
        ("local from = '-' while true do local page = redis.call('XRANGE', 's', from, '+', 'COUNT', 9) if not page[1] then break end from = '(' .. page[#page][1] end",
         "local n = 0 while #redis.call('LRANGE', 'queue:' .. n, 0, 0) > 0 do n = n + 1 end"),
        ("local function page(n) return redis.call('LRANGE', 'l', n * 9, n * 9 + 8) end local n = 0 while next(page(n)) do n = n + 1 end",
         "local at = 0 while redis.call('ZCOUNT', 'z', at, at) > 0 do at = at + 1 end"),
    ]);
}

#[test]
#[rustfmt::skip]
fn huge_counts() {
    twins(HugeCount, &[
        ("for i = 1, 100000000 do end", "for i = 1, 1000 do end"),
        ("for i = 1, 1e9 do end", "for i = 1, 1e9, 1e8 do end"),
        ("for i = 2^31, 1, -1 do end", "for i = 2^31, 1 do end"),
        ("local n = 1000 * 1000 * 50 for i = 1, n do end", "local n = tonumber(ARGV[1]) or 1e9 for i = 1, n do end"),
        ("local o = {} for i = 1, o.n or 1e9 do end", "local o = {} o[ARGV[1]] = ARGV[2] for i = 1, o.n or 1e9 do end"),
        ("for i = 1, math.huge do end", "for i = 1, math.huge do if not ARGV[i] then break end end"),
        ("for i = 1, 0xFFFFFFFF do if not redis.call('LPOP', 'q') then break end end", "for t = 1700000000, 1700000060 do end"),
        ("local i = 0 while i < 1e9 do i = i + 1 end", "local i = 1 while i < 1e9 do i = i * 2 end"),
        ("local i = 1e9 repeat i = i - 1 until i == 0", "local i = ARGV[1] + 0 while i < 1e9 do i = i + 1 end"),
    ]);
}

#[test]
#[rustfmt::skip]
fn whole_collections() {
    twins(WholeCollection, &[
        ("for _, m in ipairs(redis.call('SMEMBERS', KEYS[1])) do end", "for _, k in ipairs(KEYS) do redis.call('SMEMBERS', k) end"),
        ("local all = redis.call('HGETALL', 'h') for i = 1, #all, 2 do end", "for i = 1, #ARGV, 2 do end"),
        ("for _, v in pairs(redis.call('LRANGE', 'l', 0, -1)) do end", "for _, v in pairs(redis.call('LRANGE', 'l', 0, 99)) do end"),
        ("for i = 0, redis.call('LLEN', 'l') - 1 do end", "for i = 1, math.min(redis.call('LLEN', 'l'), 100) do end"),
        ("local function each(t) for _ in ipairs(t) do end end each(redis.call('ZRANGEBYSCORE', 'z', 0, ARGV[1]))",
         "local function each(t) for _ in ipairs(t) do end end each(redis.call('ZRANGEBYSCORE', 'z', 0, ARGV[1], 'LIMIT', 0, 9))"),
    ]);
}

#[test]
fn a_loop_that_steps_through_one_reply_is_counted() {
    let remove = "redis.call('LREM', KEYS[1], 0, t[n]) n = n + 1";
    let read = "redis.call('LRANGE', KEYS[1], 0, 9)";
    for rest in [
        format!("while n <= #t do {remove} end"),
        format!("while #t >= n do {remove} end"),
        format!("while t[n] do {remove} end"),
        format!("while t[n] ~= nil do {remove} end"),
        format!("repeat {remove} until n > #t"),
        format!("local size = #t while n < size + 1 do {remove} end"),
        format!("while true do local v = t[n] if not v then break end {remove} end"),
        format!("while n <= #t do {remove} t = {read} end"),
        format!("while t[n] do {remove} t = {read} end"),
        "while #t > 0 do redis.call('LREM', KEYS[1], 0, table.remove(t)) end".into(),
    ] {
        assert_eq!(checked(format!("local t = {read} local n = 1 {rest}")).loops, [], "{rest}");
    }
    let again = format!(
        "local t = {read} while #t > 0 do redis.call('LTRIM', KEYS[1], 10, -1) t = {read} end"
    );
    assert_eq!(checked(again).loops, [Loop { line: 1, kind: Drain }]);
}

#[test]
#[rustfmt::skip]
fn a_search_does_not_cap_a_scan_but_a_count_does() {
    for (statement, ends, is_full_scan) in [
        ("if string.find(k, ARGV[1]) then hit = true end", "hit", true),
        ("if k:match('^a') ~= nil then hit = true break end", "hit == true", true),
        ("if string.sub(k, 1, 4) == 'user' then hit = 1 end", "hit == 1", true),
        ("if string.find(k, 'a') then hit = 'yes' end", "hit ~= nil", true),
        ("hit = string.find(k, 'a', 1, true)", "hit", true),
        ("local at = k:find('a') if at then hit = true end", "hit", true),
        ("if cjson.decode(redis.call('GET', k)).state == 'x' then hit = true end", "hit", true),
        ("if is_wanted(k) or wanted[k] then hit = true end", "hit", true),
        ("if string.find(k, 'a') then return k end", "false", true),
        ("n = n + 1 if n > 99 then hit = true end", "hit", false),
        ("n = n + 1 if n == 99 then hit = 1 end", "hit", false),
        ("n = n + #k if tostring(n) == ARGV[1] then hit = true end", "hit", false),
        ("table.insert(wanted, k) if #wanted == 99 then hit = true end", "hit", false),
        ("if is_spent(k) then hit = true end", "hit", false),
        ("if tostring(redis.call('INCR', 'n')) == ARGV[1] then hit = true end", "hit", false),
    ] {
        let script = format!(
            "local c, n, wanted, hit = '0', 0, {{}} local spent = 0 \
             local function is_wanted(k) return k:find('a') end \
             local function is_spent(k) spent = spent + 1 return spent > 99 end \
             repeat local r = redis.call('SCAN', c) c = r[1] \
             for _, k in ipairs(r[2]) do {statement} end until {ends} or c == '0'"
        );
        let expected = is_full_scan.then_some(Loop { line: 1, kind: FullScan });
        assert_eq!(checked(script).loops, expected.as_slice(), "{statement}");
    }
}

#[test]
fn a_loop_is_reported_at_its_first_line() {
    let analysis = checked(
        "#!lua\nlocal s = [[\n]]\nwhile true do\n  repeat\n  until not redis.call('LPOP', 'q')\nend",
    );
    assert_eq!(analysis.loops, [Loop { line: 4, kind: Endless }, Loop { line: 5, kind: Drain }]);
}

/// Each pair is a script with one loop of this kind, and a twin with none of any.
#[track_caller]
fn twins(kind: LoopKind, pairs: &[(&str, &str)]) {
    for (hazard, twin) in pairs {
        assert_eq!(checked(hazard).loops, [Loop { line: 1, kind }], "{hazard}");
        assert_eq!(checked(twin).loops, [], "{twin}");
    }
}
