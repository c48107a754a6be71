//! Junk, and scripts that are huge in one way or another.

use super::super::{analyse, is_large};
use super::{calls, checked, read};

const FLUSH: &str = "redis.call('FLUSHALL')";

#[test]
fn depth_needs_no_stack() {
    let nested = |open: &str, inner: &str, close: &str, depth| {
        [open.repeat(depth), inner.into(), close.repeat(depth)].concat()
    };
    let scripts = [
        format!("redis.call{}", nested("(", "'FLUSHALL'", ")", 100_000)),
        format!("return {}", nested("{", FLUSH, "}", 20_000)),
        format!("redis.call({})", nested("''..", "'FLUSHALL'", "", 20_000)),
        format!("{}.redis.call('FLUSHALL')", nested("", "_G", "._G", 20_000)),
        nested("do ", FLUSH, " end", 20_000),
        nested("return function() ", FLUSH, " end", 10_000),
    ];
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    let judge = move || scripts.map(|script| calls(&checked(script), "FLUSHALL"));
    assert_eq!(small_stack.spawn(judge).unwrap().join().unwrap(), [true; 6]);
}

#[test]
fn long_chains_of_wrappers_are_followed() {
    let chain: String =
        (1..3000).map(|n| format!("local function f{n}(c) return f{}(c) end\n", n - 1)).collect();
    assert!(calls(
        &checked(format!("local f0 = redis.call {chain} f2999('FLUSHALL')")),
        "FLUSHALL"
    ));
}

#[test]
fn work_that_is_not_linear_stops_but_keeps_the_calls() {
    let analysis = read(format!("{} {FLUSH} {}", "while x do ".repeat(3000), "end ".repeat(3000)));
    assert_eq!(analysis.unchecked, Some("it is too complex to analyse"));
    assert!(calls(&analysis, "FLUSHALL"));
}

#[test]
fn values_that_feed_themselves_settle() {
    let analysis = checked(
        "local s, t = 'a', {} for i = 1, 9 do s = s .. s .. 'b' t[s] = t t = t[s] end
         local function f(...) return f(1, ...), redis.call(...) end f(s)",
    );
    assert!(calls(&analysis, "?"));
}

#[test]
fn the_result_stays_small_and_keeps_every_name() {
    let sets: String =
        (0..5000).map(|n| format!("run('SET', 'key{n}') while true do end\n")).collect();
    let others: String = (0..300).map(|n| format!("run('C{n}')")).collect();
    let analysis = checked(format!(
        "local function run(...) redis.call(...) end {sets} {others} run('FLUSHALL')"
    ));
    assert_eq!((analysis.calls.len(), analysis.loops.len()), (33 + 300 + 1, 16));
    assert!(calls(&analysis, "FLUSHALL"));
}

#[test]
fn a_name_that_does_not_fit_makes_the_script_unchecked() {
    let direct: String = (0..2000).map(|n| format!("redis.call('C{n}')")).collect();
    let table: String = (0..200).map(|n| format!("'C{n}',")).collect();
    assert_eq!(read(direct).unchecked, Some("it names too many commands"));
    assert_eq!(
        read(format!("redis.call(({{{table}}})[ARGV[1]])")).unchecked,
        Some("a call in it can name too many commands")
    );
}

#[test]
fn a_large_library_is_analysed_function_by_function() {
    let functions: String = (0..500)
        .map(|n| format!("redis.register_function('f{n}', function() run('GET', 'k{n}') end)\n"))
        .collect();
    let library =
        checked(format!("#!lua name=big\nlocal function run(...) redis.call(...) end {functions}"));
    assert_eq!(
        library.functions.iter().filter(|(_, function)| function.calls.len() == 1).count(),
        500
    );
}

#[test]
fn dense_code_counts_as_large() {
    assert!(is_large("x=1 ".repeat(10_000).as_bytes()));
    assert!(!is_large(
        "    local result = redis.call(command, queueKey)\n".repeat(1000).as_bytes()
    ));
}

#[test]
fn a_huge_value_is_read_but_huge_code_is_not() {
    assert!(calls(
        &checked(format!("redis.call('SET', 'k', [[{}]]) {FLUSH}", "x".repeat(2 << 20))),
        "FLUSHALL"
    ));
    assert_eq!(read("x".repeat(2 << 20)).unchecked, Some("it is too large to analyse"));
}

#[test]
fn a_long_bracket_of_level_256_is_unchecked() {
    let script = |level| format!("local s = [{0}[ ]] ]{0}] {FLUSH}", "=".repeat(level));
    assert!(calls(&checked(script(255)), "FLUSHALL"));
    assert_eq!(read(script(256)).unchecked, Some("it has a long bracket of level 256 or more"));
}

#[test]
fn a_script_that_loads_itself_is_unchecked() {
    let script = (0..20).fold(FLUSH.to_owned(), |inner, n| {
        format!("loadstring[{0}[{inner} ]{0}]()", "=".repeat(n))
    });
    assert_eq!(read(script).unchecked, Some("it runs code that it builds at run time"));
}

#[test]
fn every_stage_stops_when_the_time_is_up() {
    let script = "while redis.call('LPOP', KEYS[1]) do end\n".repeat(100);
    let mut total = 0;
    analyse(script.as_bytes(), &mut || {
        total += 1;
        false
    });
    assert!(total > 20);
    for allowed in 0..total {
        let mut polls = 0;
        let analysis = analyse(script.as_bytes(), &mut || {
            polls += 1;
            polls > allowed
        });
        assert_eq!(
            (analysis.unchecked, polls),
            (Some("it takes too long to analyse"), allowed + 1)
        );
    }
}

#[test]
fn junk_never_panics() {
    let tokens: Vec<_> = "redis.call redis.register_function pcall loadstring unpack ARGV x y 'LPOP' 1 ... ( ) ( ) { } [ ] \
        [[ ]] [=[ ' \" \\ -- \n \0 é , . : = == .. # - local function end end while do repeat until for in if then \
        elseif else return break not and or true"
        .split(' ')
        .collect();
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..2000 {
        let script: Vec<_> =
            (0..rng.usize(..30)).map(|_| tokens[rng.usize(..tokens.len())]).collect();
        let script = script.join([" ", ""][rng.usize(..2)]);
        let lines = 1..=script.split('\n').count() as u32;
        assert!(read(&script).calls.iter().all(|call| lines.contains(&call.line)), "{script}");
    }
    let mut bytes = vec![0; 4096];
    rng.fill(&mut bytes);
    assert!(read(bytes).unchecked.is_some());
}
