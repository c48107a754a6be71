//! The results as Markdown, padded so that it also reads well in a terminal.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;
use std::{fs, iter};

use anyhow::Result;

use crate::process::output;
use crate::results::{Metric, Results, figure};
use crate::scenario::Scenario;
use crate::setup::Programs;
use crate::targets::{self, Bound, Target};

pub fn print_list(scenarios: &[Scenario]) {
    for scenario in scenarios {
        let names: Vec<_> = scenario.contenders.iter().map(|it| it.name()).collect();
        println!("{:18}{}\n{:18}{}", scenario.name, scenario.about, "", names.join(", "));
    }
}

pub fn print_setup(programs: &Programs, rounds: usize, duration: Duration) -> Result<()> {
    let version = output(Command::new(&programs.server).arg("--version"))?;
    let server = version.split(" sha=").next().unwrap_or_default().replace("server v=", "");
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name\t: "));
    let processor = model.unwrap_or(std::env::consts::ARCH);
    println!("{server}; server, load and proxy on one core of {processor}.");
    println!("Medians of {rounds} × {duration:?}. CPU is for one command, latency for one batch.");
    println!("In brackets is the ratio to the row in bold.");
    println!("Spread is the range of the first column's trials over their median.");
    if cfg!(debug_assertions) {
        println!("**This is a debug build, so its figures mean nothing.**");
    }
    Ok(())
}

pub fn print_scenario(scenario: &Scenario, results: &Results) {
    let Scenario { name, about, contenders, .. } = scenario;
    let samples = contenders.iter().flat_map(|&contender| results.samples(name, contender));
    let metrics: BTreeSet<Metric> = samples.flat_map(|sample| sample.keys().copied()).collect();
    let Some(&first_metric) = metrics.first() else { return };
    let reference = *contenders.iter().find(|it| it.is_respguard()).unwrap_or(&contenders[0]);

    let headings = metrics.iter().map(|metric| metric.heading());
    let headings = iter::once("Contender").chain(headings).chain(["Spread"]);
    let mut rows = vec![headings.map(str::to_owned).collect()];
    for &contender in contenders {
        let cell = |&metric: &Metric| {
            let Some(value) = results.median(name, contender, metric) else { return String::new() };
            let is_compared = contender != reference && metric != Metric::LoadCpu;
            match results.median(name, reference, metric) {
                Some(base) if is_compared => {
                    format!("{} ({}x)", figure(value), figure(value / base))
                }
                _ => figure(value),
            }
        };
        let emphasis = if contender == reference { "**" } else { "" };
        let mut row = vec![format!("{emphasis}{}{emphasis}", contender.name())];
        row.extend(metrics.iter().map(cell));
        let spread = results.spread(name, contender, first_metric);
        row.push(spread.map(|share| format!("{:.0}%", share * 100.0)).unwrap_or_default());
        rows.push(row);
    }
    println!("\n### {name}\n\n{about}.\n");
    print_table(&rows, 1);
}

pub fn print_targets(results: &Results) {
    let headings = ["Scenario", "Figure", "Of", "Target", "Measured", "Result"];
    let mut rows = vec![headings.map(str::to_owned).to_vec()];
    let targets = targets::all();
    rows.extend(targets.iter().filter_map(|target| target_row(target, results)));
    let measured = rows.len() - 1;
    if measured == 0 {
        return;
    }
    println!("\n### Targets\n");
    print_table(&rows, 3);
    if measured < targets.len() {
        println!("\nThis run does not measure the other {}.", targets.len() - measured);
    }
}

fn target_row(target: &Target, results: &Results) -> Option<Vec<String>> {
    let measured = target.measured(results)?;
    let (of, unit) = match target.baseline {
        Some(baseline) => (format!("{} ÷ {}", target.subject.name(), baseline.name()), "x"),
        None => (target.subject.name().to_owned(), ""),
    };
    let verdict = |met| if met { "pass" } else { "**miss**" };
    let (bound, result) = match target.bound {
        Bound::AtLeast(least) => (format!("≥ {least}{unit}"), verdict(measured >= least)),
        Bound::AtMost(most) => (format!("≤ {most}{unit}"), verdict(measured <= most)),
        Bound::None => (String::new(), ""),
    };
    let heading = target.metric.heading().to_owned();
    let measured = figure(measured) + unit;
    Some(vec![target.scenario.clone(), heading, of, bound, measured, result.to_owned()])
}

/// The first row is the header. Columns after `text_columns` are aligned to the right.
fn print_table(rows: &[Vec<String>], text_columns: usize) {
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..rows[0].len()).filter_map(widest).collect();
    let print_row = |row: &[String], fill: &str| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            let padding = fill.repeat(width - cell.chars().count());
            if column < text_columns { format!("{cell}{padding}") } else { padding + cell }
        });
        println!("| {} |", cells.collect::<Vec<_>>().join(" | "));
    };
    print_row(&rows[0], " ");
    print_row(&vec![":".to_owned(); widths.len()], "-");
    for row in &rows[1..] {
        print_row(row, " ");
    }
}
