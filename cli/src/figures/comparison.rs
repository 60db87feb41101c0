//! Several simulations of one workload as one table, with a column for each policy.

use std::io;

use rackem_accounting::{ClassWaits, Record, Row, Summary, Waits};

use super::{Grid, amount, duration, goodput, percent};
use rackem_console::show::{line, or_dash, table};

/// One policy's simulation. `summary` and `accounts` are those of the record after its warm-up.
pub struct Column<'a> {
    pub policy: &'static str,
    pub record: &'a Record,
    pub summary: &'a Summary,
    pub accounts: &'a [Row],
    /// How many jobs.
    pub refused: usize,
}

/// A row's label, and how its cell is read from a `T`.
type Figure<T, Cell> = (&'static str, fn(&T) -> Cell);

const FIGURES: [Figure<Summary, Option<String>>; 16] = [
    ("Charged GPU hours", |of| Some(amount(of.charged_gpu_hours))),
    ("Free GPU hours", |of| Some(amount(of.free_gpu_hours))),
    ("Occupancy", |of| of.occupancy_pct.map(percent)),
    ("Occupancy by charged jobs", |of| of.occupancy_allocated_pct.map(percent)),
    ("Occupancy by gangs", |of| of.occupancy_gangs_pct.map(percent)),
    ("Owed hours delivered", |of| of.owed_pct.map(percent)),
    ("Owed hours delivered, worst team", |of| of.owed_worst_pct.map(percent)),
    ("Idle trays while jobs waited", |of| of.idle_trays.map(amount)),
    ("Stranded trays", |of| of.stranded_trays.map(amount)),
    ("Preemptions", |of| Some(amount(of.preemptions as f64))),
    ("GPU time lost", |of| of.lost_pct.map(percent)),
    ("Goodput", |of| of.goodput?.ratio.map(goodput::ratio)),
    ("Promised starts", |of| Some(amount(of.promises as f64))),
    ("Promised starts missed", |of| Some(amount(of.promises_missed as f64))),
    ("Promised starts missed with no fault", |of| Some(amount(of.promises_missed_no_fault as f64))),
    ("Blocks used, over the fewest possible", |of| of.blocks_ratio.map(|ratio| format!("{ratio:.3}"))),
];
const CLASSES: [Figure<ClassWaits, Waits>; 4] =
    [("all jobs", |of| of.all), ("debug jobs", |of| of.debug), ("gangs", |of| of.gang), ("giants", |of| of.giant)];
const WAITS: [Figure<Waits, Option<f64>>; 4] =
    [("p50", |of| of.p50_s), ("p90", |of| of.p90_s), ("p99", |of| of.p99_s), ("max", |of| of.max_s)];

/// Without the rows that no policy has a figure for.
pub fn to_grid(columns: &[Column]) -> Grid {
    let mut rows = Vec::new();
    let mut add = |label: &str, cell: &dyn Fn(&Column) -> Option<String>| {
        let cells = Vec::from_iter(columns.iter().map(cell));
        if cells.iter().any(Option::is_some) {
            rows.push([label.to_owned()].into_iter().chain(cells.into_iter().map(or_dash)).collect());
        }
    };
    add("Jobs refused", &|column| Some(amount(column.refused as f64)));
    for (label, figure) in FIGURES {
        add(label, &|column| figure(column.summary));
    }
    for (class, waits) in CLASSES {
        for (rank, wait) in WAITS {
            add(&format!("Wait of {class}, {rank}"), &|column| wait(&waits(&column.summary.waits)).map(duration));
        }
    }
    (["FIGURE"].into_iter().chain(columns.iter().map(|column| column.policy)).collect(), rows)
}

pub fn print(heading: impl IntoIterator<Item = (&'static str, String)>, columns: &[Column]) -> io::Result<()> {
    table(&[], heading.into_iter().map(|(label, fact)| vec![label.into(), fact]))?;
    line("")?;
    let (header, rows) = to_grid(columns);
    table(&header, rows)
}
