//! The dashboard's rankings of senders, commands and keys, by server time, number and bytes.

use crate::{
    observe::{
        Sender,
        traffic::{
            ByBytes, ByServerTime, CommandName, EndpointShape, HotKeyRow, Overview, Ranked,
            SentCommand,
        },
    },
    report::page::{Bar, BarList, format},
};

pub fn by_server_time(time: &ByServerTime) -> [BarList; 2] {
    let unit = if time.rough { "Rough, last minute" } else { "Last minute" };
    let list = |id, title, bars| BarList {
        empty: "No commands lately.",
        ..BarList::new(id, title, unit, bars)
    };
    let senders = time.clients.iter().map(|it| sender(it, format::percent(it.share)));
    let mut senders = list("server-time", "Server time by sender", senders.collect());
    if !senders.bars.is_empty() {
        let seconds = time.clients.iter().map(|it| it.per_second).sum::<f64>() / 1e6;
        senders.note = format!("Together they took {} of each second.", format::latency(seconds));
    }
    if time.rough {
        senders.note += " The figures are rough: they come from sizes and timing alone. \
            They are measured if a client's user, or the proxy's own login, may run INFO.";
    }
    let commands = time.commands.iter().filter(|it| it.share >= 0.0001).map(sent_command);
    [senders, list("server-time-commands", "Server time by command", commands.collect())]
}

pub fn by_commands(traffic: &Overview) -> [BarList; 3] {
    let list =
        |id, title, empty, bars| BarList { empty, ..BarList::new(id, title, "Per second", bars) };
    let clients = traffic.clients.iter().map(|it| sender(it, format::rate(it.per_second)));
    let commands = traffic.commands.iter().map(command);
    let hot_keys = traffic.hot_keys.iter().map(hot_key);
    let mut hot_keys =
        list("hot-keys", "Hot keys", "No single key stands out.", hot_keys.collect());
    if traffic.hot_keys.iter().any(|it| it.item.key.is_none()) {
        hot_keys.note = "Each row is one key. Its name may hold a secret, so the page shows its \
            shape and a tag that tells it from others of that shape. To show the name, save this \
            in the configuration:"
            .into();
        hot_keys.command = "[http]\nkeys = \"full\"";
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
        .with_identity(ranked.item.app_id())
}

fn sent_command(ranked: &Ranked<SentCommand>) -> Bar {
    let SentCommand { sender, command, shape } = &ranked.item;
    let name = shape.as_ref().map_or(command.to_string(), |shape| format!("{command} {shape}"));
    Bar::code(&name, format::percent(ranked.share), ranked.share)
        .with_note(format::sender(sender).0)
        .with_identity(ranked.item.id())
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
    let HotKeyRow { shape, tag, db, key } = &ranked.item;
    let mut note = format!("{} of key accesses", format::percent(ranked.share));
    note.extend(key.is_none().then(|| format!(" · tag {tag}")));
    note.extend(db.filter(|&db| db != 0).map(|db| format!(" · db {db}")));
    note.extend(shape.endpoint.as_ref().map(|endpoint| format!(" · on {endpoint}")));
    Bar::code(key.as_ref().unwrap_or(&shape.shape), format::rate(ranked.per_second), ranked.share)
        .with_note(note)
        .with_identity((shape, tag, db))
}
