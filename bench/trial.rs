//! One measurement of one contender.

use std::io::Read;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::contender::Contender;
use crate::load::{FanOut, Load, Paced, Reconnect, Steady};
use crate::process::Usage;
use crate::results::{Metric, Sample};
use crate::scenario::Work;
use crate::stage::{Programs, Stage};
use crate::traffic::{KEY_PREFIX, Operation, Traffic, key};
use crate::wire::{Batch, Client, bulk};

const WARM_UP: Duration = Duration::from_millis(100);
const SETTLING: Duration = Duration::from_millis(1500);
/// How long clients are silent before they count as idle.
const SILENCE: Duration = Duration::from_secs(1);

pub fn run(
    work: Work,
    contender: Contender,
    programs: &Programs,
    duration: Duration,
) -> Result<Sample> {
    let mut stage = Stage::start(contender, work, programs)?;
    let address = stage.address();
    match work {
        Work::Steady(traffic) => {
            let batches = prepare(&mut stage, traffic)?;
            let mut load = Steady::connect(address, traffic, &batches)?;
            if matches!(traffic.operation, Operation::Hset | Operation::Count) {
                // By then every key has its TTL, as in an app that has been running for a while.
                load.run(SETTLING)?;
            }
            let sample = measure(&stage, load, duration)?;
            stage.confirm_recording(contender)?;
            confirm_expiries(&mut stage, contender, traffic)?;
            Ok(sample)
        }
        Work::Paced(traffic, rate) => {
            let batches = prepare(&mut stage, traffic)?;
            let mut load = Paced { clients: Steady::connect(address, traffic, &batches)?, rate };
            load.run(SETTLING)?;
            measure(&stage, load, duration)
        }
        Work::Reconnect(traffic) => {
            let batches = &prepare(&mut stage, traffic)?;
            measure(&stage, Reconnect { address, login: traffic.login(), batches }, duration)
        }
        Work::FanOut { subscribers } => {
            measure(&stage, FanOut::connect(address, subscribers)?, duration)
        }
        Work::Idle(traffic) => measure_idle(&mut stage, traffic),
        Work::ListKeys { keys } => measure_listing(&mut stage, keys),
    }
}

fn prepare(stage: &mut Stage, traffic: Traffic) -> Result<Vec<Batch>> {
    traffic.seed(&mut stage.admin)?;
    if traffic.operation == Operation::Script {
        Client::connect(stage.address())?.exchange(&traffic.script_introduction())?;
    }
    Ok(traffic.batches())
}

fn measure(stage: &Stage, mut load: impl Load, duration: Duration) -> Result<Sample> {
    let mut meters =
        vec![(Metric::RedisCpu, stage.server.usage()), (Metric::LoadCpu, Usage::own())];
    meters.extend(stage.proxy.as_ref().map(|proxy| (Metric::ProxyCpu, proxy.usage())));
    let read_meters = || meters.iter().map(|(_, usage)| usage.cpu()).collect::<Result<Vec<_>>>();

    // Twice, so that each of thousands of clients has sent more than one batch.
    (0..2).try_for_each(|_| load.run(WARM_UP).map(drop))?;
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
    with_peak_memory(stage, sample)
}

/// A policy that attaches nothing is fast, so its figures count only if it was at work.
fn confirm_expiries(stage: &mut Stage, contender: Contender, traffic: Traffic) -> Result<()> {
    let covered = matches!(contender, Contender::OnePolicy | Contender::ThousandPolicies);
    let expected = (covered && traffic.operation != Operation::Get)
        || traffic.operation == Operation::SetExpiring;
    let keyspace: String = redis::cmd("INFO").arg("keyspace").query(&mut stage.admin)?;
    let attached = !keyspace.contains(",expires=0,");
    ensure!(attached == expected, "expiries expected: {expected}; the server has {keyspace:?}");
    Ok(())
}

fn measure_idle(stage: &mut Stage, traffic: Traffic) -> Result<Sample> {
    let batches = prepare(stage, traffic)?;
    let proxy = stage.proxy.as_ref().context("there is no proxy to measure")?;
    // Memory that the first client costs, such as code paged in, is not the cost of a client.
    Steady::connect(proxy.address, Traffic { clients: 1, ..traffic }, &batches)?.run(WARM_UP)?;

    let before = proxy.usage().resident_kib()?;
    let mut clients = Vec::new();
    for batch in batches.iter().cycle().take(traffic.clients) {
        let mut client = Client::connect(proxy.address)?;
        client.exchange(batch)?;
        clients.push(client);
    }
    sleep(SILENCE);
    let growth = proxy.usage().resident_kib()? - before;
    with_peak_memory(stage, Sample::from([(Metric::ClientMemory, growth / clients.len() as f64)]))
}

fn measure_listing(stage: &mut Stage, keys: usize) -> Result<Sample> {
    const FILL: &str =
        "for n = 0, ARGV[2] - 1 do redis.call('SET', string.format('%s%07d', ARGV[1], n), 1) end";
    const LOG_LENGTH: usize = 1_000_000;
    let mut setup = redis::pipe();
    setup.cmd("EVAL").arg((FILL, 0, KEY_PREFIX, keys));
    setup.cmd("CONFIG").arg(("SET", "slowlog-max-len", LOG_LENGTH));
    setup.cmd("CONFIG").arg(("SET", "slowlog-log-slower-than", 0));
    setup.cmd("SLOWLOG").arg("RESET").exec(&mut stage.admin)?;

    let entry_length = bulk(&key(0)).len();
    let mut reply = vec![b' '; keys * entry_length];
    let mut client = Client::connect(stage.address())?;
    let started = Instant::now();
    client.exchange(&Batch::of(&["KEYS", "*"], &format!("*{keys}\r\n")))?;
    client.into_stream().read_exact(&mut reply)?;
    let elapsed = started.elapsed();

    let mut entries: Vec<&[u8]> = reply.chunks(entry_length).collect();
    entries.sort_unstable();
    let is_right = |(number, entry): (usize, &&[u8])| *entry == bulk(&key(number)).as_bytes();
    ensure!(entries.iter().enumerate().all(is_right), "KEYS did not give every key once");

    let log: Vec<Vec<redis::Value>> =
        redis::cmd("SLOWLOG").arg(("GET", LOG_LENGTH)).query(&mut stage.admin)?;
    let holds = log.iter().filter_map(|entry| match entry.get(2) {
        Some(redis::Value::Int(micros)) => Some(*micros),
        _ => None,
    });
    let longest_micros = holds.max().context("SLOWLOG is empty")?;
    let sample = Sample::from([
        (Metric::LongestHold, longest_micros as f64 / 1e3),
        (Metric::TotalTime, elapsed.as_secs_f64() * 1e3),
    ]);
    with_peak_memory(stage, sample)
}

fn with_peak_memory(stage: &Stage, mut sample: Sample) -> Result<Sample> {
    if let Some(proxy) = &stage.proxy {
        sample.insert(Metric::PeakMemory, proxy.usage().peak_kib()? / 1024.0);
    }
    Ok(sample)
}
