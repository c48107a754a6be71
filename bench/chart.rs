//! An SVG of proxy CPU: a row of panels for each command, a panel for each pipeline depth.

use std::fmt::{self, Write};

use anyhow::{Result, ensure};

use crate::contender::Contender::{self, *};
use crate::results::{Metric, Results, figure};
use crate::scenario::DEPTHS;

// Mid-tones without a background are readable on both light and dark pages.
const INK: &str = "#768390";
const PEER: &str = "#98a2ad";
const OURS: &str = "#e5534b";

const LABELS_WIDTH: usize = 160;
const PANEL_WIDTH: usize = 220;
const LONGEST_BAR: f64 = 150.0;
const LINE: usize = 22;

pub fn render(results: &Results) -> Result<String> {
    let mut body = String::new();
    let mut top = 3 * LINE;
    for command in ["GET", "SET"] {
        let rows = rows(results, command);
        if !rows.is_empty() {
            draw_panels(&mut body, command, &rows, top)?;
            top += (rows.len() + 2) * LINE;
        }
    }
    ensure!(!body.is_empty(), "the chart needs a proxy's results from get-* or set-*");

    let (width, height) = (LABELS_WIDTH + DEPTHS.len() * PANEL_WIDTH, top - LINE);
    let title = "Proxy CPU for one command, in nanoseconds";
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">
<title>{title}</title>
<text x="8" y="18" font-size="16" font-weight="600">{title}</text>
<text x="8" y="37">Shorter is better. Each panel has its own scale.</text>
{body}</svg>
"#
    ))
}

struct Row {
    contender: Contender,
    by_depth: [Option<f64>; DEPTHS.len()],
}

fn rows(results: &Results, command: &str) -> Vec<Row> {
    let row = |contender| {
        let scenario = |depth| format!("{}-{depth}", command.to_lowercase());
        let cpu = |depth| results.median(&scenario(depth), contender, Metric::ProxyCpu);
        Row { contender, by_depth: DEPTHS.map(cpu) }
    };
    let rows = [Twemproxy, Predixy, Haproxy, Respguard].map(row);
    rows.into_iter().filter(|row| row.by_depth.iter().any(Option::is_some)).collect()
}

fn draw_panels(svg: &mut String, command: &str, rows: &[Row], top: usize) -> fmt::Result {
    let baseline = |line: usize| top + (line + 1) * LINE;
    for (line, row) in rows.iter().enumerate() {
        let (x, y, name) = (LABELS_WIDTH - 10, baseline(line), row.contender.name());
        writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="end">{name}</text>"#)?;
    }
    for (panel, depth) in DEPTHS.into_iter().enumerate() {
        let values = || rows.iter().map(|row| row.by_depth[panel]);
        let Some(most) = values().flatten().reduce(f64::max) else { continue };
        let x = LABELS_WIDTH + panel * PANEL_WIDTH;
        let heading = format!("{command}, pipeline depth {depth}");
        writeln!(svg, r#"<text x="{x}" y="{top}" font-weight="600">{heading}</text>"#)?;
        for (line, value) in values().enumerate() {
            let Some(value) = value else { continue };
            let fill = if rows[line].contender.is_respguard() { OURS } else { PEER };
            let length = (value / most * LONGEST_BAR).ceil() as usize;
            let (y, label_x, label_y) = (baseline(line) - 12, x + length + 6, baseline(line));
            let size = format!(r#"width="{length}" height="15" rx="2""#);
            writeln!(svg, r#"<rect x="{x}" y="{y}" {size} fill="{fill}"/>"#)?;
            writeln!(svg, r#"<text x="{label_x}" y="{label_y}">{}</text>"#, figure(value))?;
        }
    }
    Ok(())
}
