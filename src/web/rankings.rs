//! The dashboard's rankings of senders, commands, keys and bytes.

use crate::{
    observe::{
        Sender,
        traffic::{ByBytes, CommandName, EndpointShape, HotKeyRow, Overview, Ranked},
    },
    report::page::{Bar, BarList, format},
};

/// Prints the busiest first arguments of two seconds, which are nearly always keys.
const FIND_HOT_KEYS: &str =
    "timeout 2 redis-cli MONITOR | awk '{print $5}' | sort | uniq -c | sort -rn | head";

pub fn by_commands(traffic: &Overview) -> [BarList; 3] {
    let list =
        |id, title, empty, bars| BarList { empty, ..BarList::new(id, title, "Per second", bars) };
    let clients = traffic.clients.iter().map(|it| sender(it, format::rate(it.per_second)));
    let commands = traffic.commands.iter().map(command);
    let hot_keys = traffic.hot_keys.iter().map(hot_key);
    let mut hot_keys =
        list("hot-keys", "Hot keys", "No single key stands out.", hot_keys.collect());
    if !hot_keys.bars.is_empty() {
        hot_keys.note = "Each row is one key. Its name may hold a secret, so the page shows its \
            shape and a tag that tells it from others of that shape. To learn the name, run this \
            against the server, which it slows for two seconds:"
            .into();
        hot_keys.command = FIND_HOT_KEYS;
    }
    [
        list("clients", "Clients", "No client has been active lately.", clients.collect()),
        list("commands", "Commands", "No commands lately.", commands.collect()),
        hot_keys,
    ]
}

pub fn by_bytes(traffic: &Overview) -> [BarList; 4] {
    let senders = |id, title, ranked: &ByBytes| {
        let bars = ranked.clients.iter().map(|it| sender(it, format::bytes(it.total)));
        BarList::new(id, title, "Last hour", bars.collect())
    };
    let shapes = |id, title, ranked: &ByBytes| {
        BarList::new(id, title, "Last hour", ranked.shapes.iter().map(shape).collect())
    };
    [
        senders("written-by", "Bytes written by", &traffic.bytes_written),
        shapes("written-to", "Bytes written to", &traffic.bytes_written),
        senders("read-by", "Bytes read by", &traffic.bytes_read),
        shapes("read-from", "Bytes read from", &traffic.bytes_read),
    ]
}

fn sender(ranked: &Ranked<Sender>, figure: String) -> Bar {
    let (name, note) = format::sender(&ranked.item);
    (Bar::plain(&name, figure, ranked.share).with_note(note))
        .with_link(format::sender_link(&ranked.item))
        .with_identity(&ranked.item)
}

fn command(ranked: &Ranked<CommandName>) -> Bar {
    let name = &ranked.item.command;
    Bar::code(name, format::rate(ranked.per_second), ranked.share).with_identity(name)
}

fn shape(ranked: &Ranked<EndpointShape>) -> Bar {
    let EndpointShape { shape, endpoint } = &ranked.item;
    Bar::code(shape, format::bytes(ranked.total), ranked.share)
        .with_note(endpoint.as_ref().map(|endpoint| format!("on {endpoint}")).unwrap_or_default())
        .with_identity(&ranked.item)
}

fn hot_key(ranked: &Ranked<HotKeyRow>) -> Bar {
    let HotKeyRow { shape, tag, db, .. } = &ranked.item;
    let mut note = format!("{} of key accesses · tag {tag}", format::percent(ranked.share));
    note.extend(db.filter(|&db| db != 0).map(|db| format!(" · db {db}")));
    note.extend(shape.endpoint.as_ref().map(|endpoint| format!(" · on {endpoint}")));
    Bar::code(&shape.shape, format::rate(ranked.per_second), ranked.share)
        .with_note(note)
        .with_identity((shape, tag, db))
}
