//! Draws the history as SVG.

use askama::Template;

use crate::{
    observe::traffic::{Point, SPAN, STEP},
    report::page::format,
};

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    id: &'static str,
    title: &'static str,
    lines: Vec<ChartLine>,
    /// The labels at the top and in the middle of the vertical axis.
    scale: [String; 2],
    minutes: u64,
    /// The tooltip of each step.
    readings: Vec<String>,
}

struct ChartLine {
    name: &'static str,
    class: &'static str,
    latest: String,
    stroke: String,
    area: String,
}

/// A line's name, its class and its value at a point.
type Series = (&'static str, &'static str, fn(&Point) -> Option<f64>);

impl Chart {
    pub fn throughput(history: &[Point]) -> Self {
        let series: [Series; 2] = [
            ("commands", "primary", |point| Some(point.commands_per_second)),
            ("errors", "block", |point| Some(point.errors_per_second)),
        ];
        Self::new("throughput", "Throughput", history, &series, 10.0, |rate| {
            format::rate(rate) + "/s"
        })
    }

    pub fn latency(history: &[Point]) -> Self {
        let series: [Series; 2] = [
            ("median", "primary", |point| point.p50_seconds),
            ("p99", "secondary", |point| point.p99_seconds),
        ];
        Self::new("latency", "Latency", history, &series, 0.000_1, format::latency)
    }

    fn new(
        id: &'static str,
        title: &'static str,
        history: &[Point],
        series: &[Series],
        least_top: f64,
        show: fn(f64) -> String,
    ) -> Self {
        // The window widens as the history grows, so that the first minutes fill the chart.
        let minutes = (history.len() as u64 * STEP / 60).clamp(1, SPAN / 60);
        let steps = (minutes * 60 / STEP) as usize;
        let history = &history[history.len().saturating_sub(steps)..];
        let points: Vec<_> = (0..steps)
            .map(|step| history.get((history.len() + step).checked_sub(steps)?))
            .collect();
        let values = series.iter().flat_map(|(_, _, value)| history.iter().filter_map(value));
        let top = round_up(values.fold(least_top, f64::max));
        let text = |value: Option<f64>| value.map_or("–".into(), show);

        let line = |&(name, class, value): &Series| {
            // A line along the axis would suggest errors where there are none.
            let is_drawn = |value: &f64| *value > 0.0 || class == "primary";
            let height = |point: &Option<&Point>| Some(value((*point)?).filter(is_drawn)? / top);
            let (stroke, area) = svg_paths(&points.iter().map(height).collect::<Vec<_>>());
            ChartLine { name, class, latest: text(history.last().and_then(value)), stroke, area }
        };
        let reading = |point: &Point| {
            let values =
                series.iter().map(|(name, _, value)| format!("{name} {}", text(value(point))));
            let age = history.last().map_or(0, |last| last.time - point.time) + STEP;
            format!(
                "{} ago · {}",
                format::duration(age as f64),
                values.collect::<Vec<_>>().join(" · ")
            )
        };
        Self {
            id,
            title,
            lines: series.iter().map(line).collect(),
            scale: [show(top), show(top / 2.0)],
            minutes,
            readings: points.iter().map(|point| point.map(reading).unwrap_or_default()).collect(),
        }
    }
}

/// The paths of a line and of the area under it, in a box of 100 by 100. Heights go from 0 to 1,
/// and `None` is a gap.
fn svg_paths(heights: &[Option<f64>]) -> (String, String) {
    let x = |step: usize| 100.0 * step as f64 / (heights.len() - 1) as f64;
    let place = |(step, height): (usize, &Option<f64>)| Some((x(step), 100.0 * (1.0 - (*height)?)));
    let places: Vec<_> = heights.iter().enumerate().map(place).collect();
    let (mut stroke, mut area) = (String::new(), String::new());
    for run in places.split(Option::is_none) {
        let Some(Some((start, _))) = run.first() else { continue };
        let run: String = run.iter().flatten().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        // `h0` makes a dot of a lone point.
        stroke += &format!("M{run}h0");
        area += &format!("M{run}V100H{start:.1}Z");
    }
    (stroke, area)
}

/// The next figure that is round, and whose half is too.
fn round_up(value: f64) -> f64 {
    let unit = 10f64.powf(value.log10().floor());
    let round = [1.0, 2.0, 3.0, 4.0, 6.0, 8.0].map(|step| step * unit);
    round.into_iter().find(|&top| top >= value).unwrap_or(10.0 * unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_breaks_the_line() {
        let (stroke, area) = svg_paths(&[Some(0.0), Some(1.0), None, None, Some(0.5)]);
        assert_eq!(stroke, "M0.0,100.0 25.0,0.0 h0M100.0,50.0 h0");
        assert_eq!(area, "M0.0,100.0 25.0,0.0 V100H0.0ZM100.0,50.0 V100H100.0Z");
    }

    #[test]
    fn the_scale_is_round_and_holds_the_peak() {
        assert_eq!([10.0, 11.0, 450.0, 8001.0].map(round_up), [10.0, 20.0, 600.0, 10_000.0]);
    }
}
