//! Rows for the commands that the table lacks, made from the server's reply to COMMAND INFO.

use std::sync::LazyLock;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

use super::{Access, Command, Effect, Keys, Role, Spec, Success, UNKNOWN, find};
use crate::resp::Reply;

/// No command's name is longer.
const MAX_NAME: usize = 64;
/// The most names for one server, and the most rows in the process.
const MAX_ROWS: usize = 4096;

/// What one server has said about its commands. Only descriptions are kept, never failures.
#[derive(Debug, Default)]
pub struct LearnedCommands(RwLock<HashMap<Box<[u8]>, Entry>>);

/// What a reply to COMMAND INFO said.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Described {
    /// [`LearnedCommands::get`] now knows the command.
    Learned,
    /// The server has no such command.
    Absent,
    /// The reply is an error, or cannot be read.
    Unavailable,
}

#[derive(Debug)]
struct Entry {
    spec: &'static Spec,
    subcommands: Vec<&'static Spec>,
}

impl LearnedCommands {
    /// The name to send with COMMAND INFO, if the table lacks the command and a server may have it.
    pub fn name_to_ask<'a>(command: &Command<'a>) -> Option<&'a [u8]> {
        let is_name = |name: &&[u8]| {
            (1..=MAX_NAME).contains(&name.len()) && name.iter().all(u8::is_ascii_graphic)
        };
        command.arg(0).filter(|name| std::ptr::eq(command.spec, UNKNOWN) && is_name(name))
    }

    /// The command with the row that the server's description gave it.
    pub fn get<'a>(&self, command: Command<'a>) -> Option<Command<'a>> {
        let (name, mut buffer) = (Self::name_to_ask(&command)?, [0; MAX_NAME]);
        let upper_case = &mut buffer[..name.len()];
        upper_case.copy_from_slice(name);
        upper_case.make_ascii_uppercase();
        let entries = self.0.read();
        let Entry { spec, subcommands } = entries.get(&*upper_case)?;
        let is_named = |row: &&&Spec| {
            let word = row.name.rsplit(' ').next().unwrap_or_default();
            command.arg(1).is_some_and(|arg| arg.eq_ignore_ascii_case(word.as_bytes()))
        };
        let row = subcommands.iter().find(is_named).unwrap_or(spec);
        Some(Command::with_spec(row, command.request))
    }

    /// Takes in the whole reply to `COMMAND INFO name`, in RESP2 or RESP3.
    pub fn learn(&self, name: &[u8], reply: &Reply) -> Described {
        let Some(info) = reply.elements().next() else { return Described::Unavailable };
        if info.is_nil() {
            return Described::Absent;
        }
        let (entry, mut entries) = (Entry::read(&info), self.0.write());
        match entry.filter(|_| entries.len() < MAX_ROWS) {
            Some(entry) => {
                entries.insert(name.to_ascii_uppercase().into(), entry);
                Described::Learned
            }
            None => Described::Unavailable,
        }
    }
}

impl Entry {
    fn read(info: &Reply) -> Option<Self> {
        // A command that the server has renamed is described under its original name.
        if let Some(spec) = find(&name_of(info)?) {
            return Some(Self { spec, subcommands: Vec::new() });
        }
        let subcommands = info.elements().nth(9).into_iter().flat_map(|list| list.elements());
        let subcommands = subcommands.map(|info| row(&info)).collect::<Option<_>>()?;
        Some(Self { spec: row(info)?, subcommands })
    }
}

fn name_of(info: &Reply) -> Option<String> {
    let name = text(&info.elements().next()?)?;
    let is_plain = name.len() <= 2 * MAX_NAME && name.bytes().all(|byte| byte.is_ascii_graphic());
    is_plain.then(|| name.to_ascii_uppercase().replace('|', " "))
}

fn row(info: &Reply) -> Option<&'static Spec> {
    let fields: Vec<_> = info.elements().collect();
    let lists = |field: usize, word: &str| {
        fields.get(field).is_some_and(|list| list.elements().any(|item| text(&item) == Some(word)))
    };
    let writes = lists(2, "write") || lists(6, "@write") || !lists(2, "readonly");
    let keys = keys(&fields, lists(2, "movablekeys"));
    let role = match keys {
        // Any argument may then be a key.
        None => Role::Unknown,
        Some(_) if lists(2, "blocking") => Role::Blocking,
        Some(_) => Role::Plain,
    };
    let keys = keys.unwrap_or(Keys::None);
    let effect = match lists(2, "write") && keys != Keys::None {
        true if fields.get(8).is_some_and(deletes_data) => Effect::Opaque,
        true => Effect::UpdatesAll(Success::NotEmpty),
        false => Effect::None,
    };
    let access = match writes {
        true if lists(2, "admin") => Access::Admin,
        true => Access::Write,
        false => Access::Read,
    };
    intern(name_of(info)?, Spec { access, role, keys, effect, ..*UNKNOWN })
}

/// Whether any of the key specifications says that the command removes data from its key.
fn deletes_data(specs: &Reply) -> bool {
    let flags = specs.elements().filter_map(|spec| field(&spec, "flags"));
    flags.flat_map(|list| list.elements()).any(|flag| text(&flag) == Some("delete"))
}

/// `None` if the description does not say where all of the keys are.
fn keys(fields: &[Reply], are_movable: bool) -> Option<Keys> {
    if !are_movable {
        let [first, last, step] = [3, 4, 5].map(|at| fields.get(at).and_then(Reply::integer));
        return match first? {
            0 => Some(Keys::None),
            first => Some(Keys::Range {
                first: first.try_into().ok()?,
                last: last?.try_into().ok()?,
                step: step?.try_into().ok().filter(|&step| step > 0)?,
            }),
        };
    }
    let specs: Vec<_> = fields.get(8)?.elements().collect();
    match &specs[..] {
        [sources] => counted_keys(sources),
        [destination, sources] => {
            let is_first_alone = number(destination, "begin_search", "index") == Some(1)
                && number(destination, "find_keys", "lastkey") == Some(0);
            let is_store = counted_keys(sources)? == Keys::Counted { count: 2, step: 1 };
            (is_first_alone && is_store).then_some(Keys::StoreCounted)
        }
        _ => None,
    }
}

/// Reads a key specification in which a count is directly followed by the keys.
fn counted_keys(spec: &Reply) -> Option<Keys> {
    let find = |name| number(spec, "find_keys", name);
    let count = number(spec, "begin_search", "index")?.checked_add(find("keynumidx")?)?;
    let step = find("keystep").filter(|&step| step > 0)?;
    (find("firstkey")?.checked_sub(find("keynumidx")?)? == 1)
        .then_some(Keys::Counted { count, step })
}

fn number(spec: &Reply, part: &str, name: &str) -> Option<u8> {
    field(&field(&field(spec, part)?, "spec")?, name)?.integer()?.try_into().ok()
}

fn field<'a>(map: &Reply<'a>, name: &str) -> Option<Reply<'a>> {
    let mut names = map.elements().step_by(2);
    map.elements().nth(names.position(|key| text(&key) == Some(name))? * 2 + 1)
}

fn text<'a>(reply: &Reply<'a>) -> Option<&'a str> {
    let simple = || reply.bytes().strip_prefix(b"+")?.strip_suffix(b"\r\n");
    std::str::from_utf8(reply.bulk().or_else(simple)?).ok()
}

/// A row lives as long as the process, so each is made only once.
fn intern(name: String, columns: Spec) -> Option<&'static Spec> {
    static ROWS: LazyLock<Mutex<Vec<&'static Spec>>> = LazyLock::new(Mutex::default);
    let mut rows = ROWS.lock();
    let same =
        rows.iter().find(|row| row.name == name && ***row == Spec { name: row.name, ..columns });
    same.copied().or_else(|| {
        (rows.len() < MAX_ROWS).then(|| {
            let row = &*Box::leak(Box::new(Spec { name: name.leak(), ..columns }));
            rows.push(row);
            row
        })
    })
}
