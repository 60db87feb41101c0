//! Plots with a bar for each row.

use rackem_accounting::Row;
use rackem_text::excerpt;

use super::plot::{Plot, TOP, WIDTH, round_steps, tick};
use crate::figures::name;

const LEFT: f64 = 170.0;
const RIGHT: f64 = WIDTH - 30.0;
const PITCH: f64 = 26.0;
/// The table below the plot has the rest.
const MOST_ACCOUNTS: usize = 40;

/// Two bars from zero, of which `inner` is the shorter, and marks across them. Each is a part of the width.
struct Bar<'a> {
    name: &'a str,
    inner: f64,
    outer: f64,
    marks: Vec<(&'static str, f64)>,
}

fn draw(description: &str, legend: &[(&str, &str)], ticks: Vec<(f64, String)>, bars: Vec<Bar>) -> String {
    let (mut plot, bottom) = (Plot::default(), TOP + PITCH * bars.len() as f64);
    let x = |part: f64| LEFT + (RIGHT - LEFT) * part;
    plot.legend(LEFT, true, legend);
    for (part, label) in ticks {
        plot.line("rule", (x(part), TOP - 4.0), (x(part), bottom + 4.0));
        plot.text("", (x(part), bottom + 14.0), "middle", &label);
    }
    for (place, Bar { name, inner, outer, marks }) in bars.into_iter().enumerate() {
        let middle = TOP + PITCH * (place as f64 + 0.5);
        plot.text("name", (LEFT - 10.0, middle), "end", &excerpt(name, 22));
        plot.bar("pale", (LEFT, x(outer)), middle - 7.0, 14.0);
        plot.bar("strong", (LEFT, x(inner)), middle - 7.0, 14.0);
        // Each is shorter than the last, so that both show where two coincide.
        for ((class, part), reach) in marks.into_iter().zip([11.0, 7.0]) {
            plot.line(class, (x(part), middle - reach), (x(part), middle + reach));
        }
    }
    plot.finish(description, bottom + 26.0)
}

pub fn waits(sizes: &[Row]) -> String {
    const TICKS: [(f64, &str); 9] = [
        (0.0, "0"),
        (10.0, "10 s"),
        (60.0, "1 min"),
        (600.0, "10 min"),
        (3_600.0, "1 h"),
        (21_600.0, "6 h"),
        (86_400.0, "1 day"),
        (604_800.0, "7 days"),
        (2_592_000.0, "30 days"),
    ];
    let longest = sizes.iter().filter_map(|row| row.waits.max_s).fold(60.0, f64::max);
    let most = TICKS.into_iter().map(|(seconds, _)| seconds).find(|seconds| *seconds >= longest).unwrap_or(longest);
    let part = |seconds: f64| seconds.ln_1p() / most.ln_1p();
    let ticks = TICKS.into_iter().filter(|(seconds, _)| *seconds <= most).map(|(at, label)| (part(at), label.into()));
    let bars = sizes.iter().filter_map(|row| {
        let marks = vec![("ink", part(row.waits.max_s?))];
        Some(Bar { name: &row.name, inner: part(row.waits.p50_s?), outer: part(row.waits.p90_s?), marks })
    });
    draw("Waits by size", &[("strong", "median"), ("pale", "p90"), ("ink", "longest")], ticks.collect(), bars.collect())
}

pub fn usage(accounts: &[Row]) -> String {
    let held = |row: &Row| row.charged_gpu_hours + row.free_gpu_hours;
    let reach = |row: &Row| held(row).max(row.budget_gpu_hours.unwrap_or(0.0));
    let mut largest: Vec<&Row> = accounts.iter().collect();
    largest.sort_by(|a, b| reach(b).total_cmp(&reach(a)));
    largest.truncate(MOST_ACCOUNTS);
    let (step, steps) = round_steps(largest.first().map_or(0.0, |row| reach(row)));
    let part = |hours: f64| hours / (step * f64::from(steps));
    let ticks = (0..=steps).map(|i| step * f64::from(i)).map(|hours| (part(hours), tick(hours)));
    let bars = largest.into_iter().map(|row| {
        let marks = [("ink", row.budget_gpu_hours), ("mark", row.owed_gpu_hours)];
        let marks = marks.into_iter().filter_map(|(class, hours)| Some((class, part(hours?)))).collect();
        Bar { name: name(row), inner: part(row.charged_gpu_hours), outer: part(held(row)), marks }
    });
    let legend = [("strong", "charged"), ("pale", "free (lease 0)"), ("ink", "budget"), ("mark", "owed")];
    draw("Usage against budget", &legend, ticks.collect(), bars.collect())
}
