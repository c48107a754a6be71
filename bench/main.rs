//! Measures respguard beside other proxies and a direct connection: `make bench`.
//!
//! The server, the load and the proxy share one core, so that what a proxy spends, or saves the
//! server, shows in throughput. Every trial gets new processes, and the contenders take turns, so
//! that a change in the machine's speed affects all alike. Markdown goes to stdout and progress to
//! stderr.

mod chart;
mod contender;
mod load;
mod process;
mod report;
mod results;
mod scenario;
mod setup;
mod targets;
mod traffic;
mod trial;
mod wire;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::contender::Contender;
use crate::results::Results;
use crate::scenario::Scenario;
use crate::setup::Programs;

/// Measure respguard beside other proxies and a direct connection, and print Markdown tables.
#[derive(Parser)]
#[command(override_usage = "make bench ARGS=\"[OPTIONS]\"")]
struct Options {
    /// Run only these scenarios; `*` at the end matches the rest of a name
    #[arg(long, short, value_name = "NAME", value_delimiter = ',')]
    scenario: Vec<String>,
    /// Run only these contenders; `*` at the end matches the rest of a name
    #[arg(long, short, value_name = "NAME", value_delimiter = ',')]
    contender: Vec<String>,
    /// Trials of each contender in each scenario; the tables give their median
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// How long a trial measures, after its warm-up
    #[arg(long, default_value = "0.5", value_parser = parse_seconds)]
    seconds: Duration,
    /// The core that everything runs on
    #[arg(long, default_value_t = 0)]
    core: usize,
    /// Write an SVG chart of proxy CPU by pipeline depth
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// List the scenarios and their contenders
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    programs: Programs,
    /// Set by `cargo bench`, and not by `cargo test --all-targets`, which also runs this program.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if !options.bench {
        eprintln!("The benchmark is not a test: run it with `make bench`.");
        return Ok(());
    }
    let scenarios = select(&options)?;
    if options.list {
        report::print_list(&scenarios);
        return Ok(());
    }

    process::prepare(options.core)?;
    report::print_setup(&options.programs, options.rounds.get(), options.seconds)?;
    let mut results = Results::default();
    let mut failures = 0;
    for scenario in &scenarios {
        failures += run(scenario, &options, &mut results);
        report::print_scenario(scenario, &results);
    }
    report::print_targets(&results);
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::render(&results)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(failures == 0, "{failures} trials failed; the tables leave them out");
    Ok(())
}

/// Runs every round of a scenario, and returns the number of trials that failed.
fn run(scenario: &Scenario, options: &Options, results: &mut Results) -> usize {
    let mut order = scenario.contenders.clone();
    let mut failures = 0;
    for round in 1..=options.rounds.get() {
        eprintln!("{}: round {round} of {}", scenario.name, options.rounds);
        for &contender in &order {
            match trial::run(scenario.work, contender, &options.programs, options.seconds) {
                Ok(sample) => results.add(&scenario.name, contender, sample),
                Err(error) => {
                    eprintln!("{}: {} failed: {error:#}", scenario.name, contender.name());
                    failures += 1;
                }
            }
        }
        order.rotate_left(1);
    }
    failures
}

fn select(options: &Options) -> Result<Vec<Scenario>> {
    let mut scenarios = scenario::all();
    for pattern in &options.scenario {
        let known = scenarios.iter().any(|scenario| matches(pattern, &scenario.name));
        ensure!(known, "no scenario is named {pattern}; --list shows them");
    }
    for pattern in &options.contender {
        let mut contenders = scenarios.iter().flat_map(|scenario| &scenario.contenders);
        let known = contenders.any(|contender| matches(pattern, contender.name()));
        ensure!(known, "no contender is named {pattern}; --list shows them");
    }
    scenarios.retain_mut(|scenario| {
        scenario.contenders.retain(|&contender| {
            let present = contender != Contender::Predixy || options.programs.predixy.is_some();
            present && is_wanted(&options.contender, contender.name())
        });
        is_wanted(&options.scenario, &scenario.name) && !scenario.contenders.is_empty()
    });
    ensure!(!scenarios.is_empty(), "none of those contenders runs those scenarios; see --list");
    Ok(scenarios)
}

fn is_wanted(patterns: &[String], name: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
