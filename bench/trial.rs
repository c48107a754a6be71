//! One measurement of one contender.

use std::io::Read;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::contender::Contender;
use crate::load::{Crowd, FanOut, Load, Paced, Reconnect, Steady, WARM_UP};
use crate::process::Usage;
use crate::results::{Metric, Sample};
use crate::scenario::Work;
use crate::setup::{Programs, Setup};
use crate::traffic::{KEY_PREFIX, Operation, Traffic, key};
use crate::wire::{Batch, Client, bulk};

const LONG_WARM_UP: Duration = Duration::from_millis(1500);
/// How long clients are silent before they count as idle.
const IDLE_TIME: Duration = Duration::from_secs(1);

pub fn run(
    work: Work,
    contender: Contender,
    programs: &Programs,
    duration: Duration,
) -> Result<Sample> {
    let mut setup = Setup::start(contender, work, programs)?;
    let address = setup.address();
    match work {
        Work::Steady(traffic) => {
            let batches = prepare(&mut setup, traffic)?;
            let mut load = Steady::connect(address, traffic, &batches)?;
            if matches!(traffic.operation, Operation::Hset | Operation::Count) {
                // By then every key has its TTL, as in an app that has been running for a while.
                load.run(LONG_WARM_UP)?;
            }
            let sample = measure(&setup, load, duration)?;
            setup.confirm_recording(contender)?;
            confirm_expiries(&mut setup, contender, traffic)?;
            Ok(sample)
        }
        Work::Paced(traffic, rate) => {
            let batches = prepare(&mut setup, traffic)?;
            let mut load = Paced { clients: Steady::connect(address, traffic, &batches)?, rate };
            load.run(LONG_WARM_UP)?;
            measure(&setup, load, duration)
        }
        Work::Reconnect(traffic) => {
            let batches = &prepare(&mut setup, traffic)?;
            measure(&setup, Reconnect { address, login: traffic.login(), batches }, duration)
        }
        Work::Crowd(traffic, each) => {
            let batches = &prepare(&mut setup, traffic)?;
            measure(&setup, Crowd { address, traffic, batches, each }, duration)
        }
        Work::FanOut { subscribers } => {
            measure(&setup, FanOut::connect(address, subscribers)?, duration)
        }
        Work::Idle(traffic) => measure_idle(&mut setup, traffic),
        Work::ListKeys { keys } => measure_listing(&mut setup, keys),
    }
}

fn prepare(setup: &mut Setup, traffic: Traffic) -> Result<Vec<Batch>> {
    traffic.seed(&mut setup.admin)?;
    if traffic.operation == Operation::Script {
        Client::connect(setup.address())?.exchange(&traffic.load_script())?;
    }
    Ok(traffic.batches())
}

fn measure(setup: &Setup, mut load: impl Load, duration: Duration) -> Result<Sample> {
    let mut meters =
        vec![(Metric::RedisCpu, setup.server.usage()), (Metric::LoadCpu, Usage::own())];
    meters.extend(setup.proxy.as_ref().map(|proxy| (Metric::ProxyCpu, proxy.usage())));
    let read_meters = || meters.iter().map(|(_, usage)| usage.cpu()).collect::<Result<Vec<_>>>();

    load.warm_up()?;
    let before = read_meters()?;
    let started = Instant::now();
    let mut tally = load.run(duration)?;
    let elapsed = started.elapsed();
    let after = read_meters()?;

    let commands = tally.commands as f64;
    tally.latencies.sort_unstable();
    let percentile_micros =
        |percent: usize| tally.latencies[tally.latencies.len() * percent / 100].as_secs_f64() * 1e6;
    let mut sample = Sample::from([
        (Metric::Throughput, commands / elapsed.as_secs_f64()),
        (Metric::P50, percentile_micros(50)),
        (Metric::P99, percentile_micros(99)),
    ]);
    for (index, &(metric, _)) in meters.iter().enumerate() {
        let spent = after[index].checked_sub(before[index]).context("a busy thread ended")?;
        sample.insert(metric, spent.as_nanos() as f64 / commands);
    }
    with_peak_memory(setup, sample)
}

/// Fails if a policy attached no TTL, since the figures would then be too good.
fn confirm_expiries(setup: &mut Setup, contender: Contender, traffic: Traffic) -> Result<()> {
    if traffic.operation == Operation::Lock {
        return Ok(());
    }
    let expected = (contender.has_policy_for_load() && traffic.operation != Operation::Get)
        || traffic.operation == Operation::SetExpiring;
    let keyspace: String = redis::cmd("INFO").arg("keyspace").query(&mut setup.admin)?;
    let attached = !keyspace.contains(",expires=0,");
    ensure!(attached == expected, "expiries expected: {expected}; the server has {keyspace:?}");
    Ok(())
}

fn measure_idle(setup: &mut Setup, traffic: Traffic) -> Result<Sample> {
    let batches = prepare(setup, traffic)?;
    let proxy = setup.proxy.as_ref().context("there is no proxy to measure")?;
    // Memory that the first client costs, such as code paged in, is not the cost of a client.
    Steady::connect(proxy.address, Traffic { clients: 1, ..traffic }, &batches)?.run(WARM_UP)?;

    let before = proxy.usage().resident_kib()?;
    let mut clients = Vec::new();
    for batch in batches.iter().cycle().take(traffic.clients) {
        let mut client = Client::connect(proxy.address)?;
        client.exchange(batch)?;
        clients.push(client);
    }
    sleep(IDLE_TIME);
    let growth = proxy.usage().resident_kib()? - before;
    with_peak_memory(setup, Sample::from([(Metric::ClientMemory, growth / clients.len() as f64)]))
}

fn measure_listing(setup: &mut Setup, keys: usize) -> Result<Sample> {
    const FILL: &str =
        "for n = 0, ARGV[2] - 1 do redis.call('SET', string.format('%s%07d', ARGV[1], n), 1) end";
    const LOG_LENGTH: usize = 1_000_000;
    let mut pipeline = redis::pipe();
    pipeline.cmd("EVAL").arg((FILL, 0, KEY_PREFIX, keys));
    pipeline.cmd("CONFIG").arg(("SET", "slowlog-max-len", LOG_LENGTH));
    pipeline.cmd("CONFIG").arg(("SET", "slowlog-log-slower-than", 0));
    pipeline.cmd("SLOWLOG").arg("RESET").exec(&mut setup.admin)?;

    let entry_length = bulk(&key(0)).len();
    let mut reply = vec![b' '; keys * entry_length];
    let mut client = Client::connect(setup.address())?;
    let started = Instant::now();
    client.exchange(&Batch::of(&["KEYS", "*"], &format!("*{keys}\r\n")))?;
    client.into_stream().read_exact(&mut reply)?;
    let elapsed = started.elapsed();

    let mut entries: Vec<&[u8]> = reply.chunks(entry_length).collect();
    entries.sort_unstable();
    let is_right = |(number, entry): (usize, &&[u8])| *entry == bulk(&key(number)).as_bytes();
    ensure!(entries.iter().enumerate().all(is_right), "KEYS did not give every key once");

    let log: Vec<Vec<redis::Value>> =
        redis::cmd("SLOWLOG").arg(("GET", LOG_LENGTH)).query(&mut setup.admin)?;
    let holds = log.iter().filter_map(|entry| match entry.get(2) {
        Some(redis::Value::Int(micros)) => Some(*micros),
        _ => None,
    });
    let longest_micros = holds.max().context("SLOWLOG is empty")?;
    let sample = Sample::from([
        (Metric::LongestHold, longest_micros as f64 / 1e3),
        (Metric::TotalTime, elapsed.as_secs_f64() * 1e3),
    ]);
    with_peak_memory(setup, sample)
}

fn with_peak_memory(setup: &Setup, mut sample: Sample) -> Result<Sample> {
    if let Some(proxy) = &setup.proxy {
        sample.insert(Metric::PeakMemory, proxy.usage().peak_kib()? / 1024.0);
    }
    Ok(sample)
}
