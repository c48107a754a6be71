//! A small shop whose apps make the usual mistakes. `make demo` runs it behind the proxy.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use redis::{Connection, RedisResult, Value};

/// Each app's name, how often a second it does its work on average, and that work.
const APPS: [(&str, f64, Work); 7] = [
    ("storefront-1", 120.0, show_product),
    ("storefront-2", 120.0, show_product),
    ("accounts", 40.0, renew_session),
    ("basket", 25.0, fill_basket),
    ("checkout-1", 4.0, pay),
    ("back-office", 0.3, list_sessions),
    ("deploy-script", 0.05, clear_cache),
];

type Work = fn(&mut Connection) -> RedisResult<()>;

fn main() -> anyhow::Result<()> {
    let variable = |name| env::var(name).with_context(|| format!("no {name}; use `make demo`"));
    let (url, dashboard) = (variable("REDIS_URL")?, variable("RESPGUARD_HTTP")?);
    let client = redis::Client::open(&*url)?;
    println!("\n  Dashboard  http://{dashboard}/\n  Proxy      {url}\n  Ctrl-C ends the demo.\n");

    let (failures, failure) = std::sync::mpsc::channel();
    for (name, rate, work) in APPS {
        let (client, failures) = (client.clone(), failures.clone());
        thread::spawn(move || failures.send(run(&client, name, rate, work).context(name)));
    }
    failure.recv()?
}

fn run(client: &redis::Client, name: &str, rate: f64, work: Work) -> RedisResult<()> {
    let mut redis = client.get_connection()?;
    send(&mut redis, &format!("CLIENT SETNAME {name}"))?;
    let start = Instant::now();
    loop {
        match work(&mut redis) {
            Err(error) if error.code() != Some("NOPERM") => return Err(error),
            _ => {}
        }
        let seconds = start.elapsed().as_secs_f64();
        let swing = 1.0 + 0.3 * (seconds / 9.0).sin() + 0.1 * (seconds / 2.3).sin();
        thread::sleep(Duration::from_secs_f64(2.0 * fastrand::f64() / (rate * swing)));
    }
}

/// Fills the cache without an expiry, which the policy supplies.
fn show_product(redis: &mut Connection) -> RedisResult<()> {
    send(redis, "GET settings:features")?;
    let product = if fastrand::u8(..6) == 0 { 1 } else { fastrand::u32(..20_000) };
    if send(redis, &format!("GET cache:product:{product}"))? == Value::Nil {
        send(redis, &format!("SET cache:product:{product} page"))?;
    }
    Ok(())
}

/// Does everything right.
fn renew_session(redis: &mut Connection) -> RedisResult<()> {
    let seconds = fastrand::u32(60..120);
    send(redis, &format!("SET session:{:016x} user EX {seconds}", fastrand::u64(..))).map(drop)
}

/// Forgets the expiry on one of its two paths.
fn fill_basket(redis: &mut Connection) -> RedisResult<()> {
    let expiry = if fastrand::u8(..3) == 0 { "" } else { "EX 600" };
    send(redis, &format!("SET basket:{} items {expiry}", fastrand::u32(..5000))).map(drop)
}

/// Takes a lock that a crash would leave behind, and releases it without checking the holder.
fn pay(redis: &mut Connection) -> RedisResult<()> {
    let lock = format!("lock:order:{}", fastrand::u32(..));
    send(redis, &format!("SETNX {lock} 1"))?;
    send(redis, &format!("DEL {lock}")).map(drop)
}

fn list_sessions(redis: &mut Connection) -> RedisResult<()> {
    send(redis, "KEYS session:00*").map(drop)
}

fn clear_cache(redis: &mut Connection) -> RedisResult<()> {
    send(redis, "FLUSHALL").map(drop)
}

fn send(redis: &mut Connection, line: &str) -> RedisResult<Value> {
    redis::Cmd::new().arg(line.split_whitespace().collect::<Vec<_>>()).query(redis)
}
