use super::{checked, shown};

const LIBRARY: &str = "#!lua name=shop
local function run(...) return redis.call(...) end
local function retry(action) return action() end
local function drain(key) while run('LPOP', key) do end end
local tools = {}
function tools.wipe() return run('FLUSHDB') end

local function read(keys) return retry(function() return run('GET', keys[1]) end) end
redis.register_function{function_name = 'Read', callback = read, flags = {'allow-stale', 'no-writes'}}
redis.register_function('reset', function(keys) drain(keys[2]) retry(tools.wipe) end)

local function register(name, callback) server.register_function(name, callback) end
register('any' .. 'thing', function(_, args) return run(unpack(args)) end)
register('nothing', function() return 1 end)
";

#[test]
fn each_function_gets_only_the_code_that_it_reaches() {
    let library = checked(LIBRARY);
    let functions: Vec<_> = library
        .functions
        .iter()
        .map(|(name, function)| {
            (name.as_str(), shown(function).join(", "), function.loops.len(), function.no_writes)
        })
        .collect();
    assert_eq!(
        functions,
        [
            ("anything", "ARGV[1] ARGV[2]".to_owned(), 0, false),
            ("nothing", String::new(), 0, false),
            ("read", "GET KEYS[1]".to_owned(), 0, true),
            ("reset", "LPOP KEYS[2], FLUSHDB".to_owned(), 1, false),
        ]
    );
}

#[test]
fn the_library_holds_everything() {
    let library = checked(LIBRARY);
    assert_eq!(shown(&library), ["LPOP KEYS[2]", "FLUSHDB", "GET KEYS[1]", "ARGV[1] ARGV[2]"]);
    assert_eq!(library.loops.iter().map(|found| found.line).collect::<Vec<_>>(), [4]);
    assert!(!library.no_writes);
}

#[test]
fn only_the_shebang_flag_declares_no_writes() {
    assert!(checked("#!lua flags=no-writes\nreturn 1").no_writes);
    assert!(checked("#!lua name=x flags=allow-stale,no-writes\r\nreturn 1").no_writes);
    assert!(!checked("#!lua name=no-writes\nreturn 1").no_writes);
    assert!(!checked("#!lua\n-- flags=no-writes").no_writes);
    assert!(!checked("-- flags=no-writes").no_writes);
}
