//! The figures of a report or a simulation, as tables, JSON and CSV.

pub mod comparison;
mod goodput;
pub mod page;

use std::io::{self, Write};

use rackem_accounting::{ClassWaits, Row, Summary};
use serde_json::Value;

use rackem_console::show::{line, or_dash, table};

/// `45 s`, `12 min`, `3.2 h`.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..119.5 => format!("{seconds:.0} s"),
        ..7_170.0 => format!("{:.0} min", seconds / 60.0),
        ..360_000.0 => format!("{:.1} h", seconds / 3_600.0),
        _ => format!("{:.0} h", seconds / 3_600.0),
    }
}

/// With decimals only while they matter.
pub fn amount(value: f64) -> String {
    if value < 100.0 && value.fract() != 0.0 {
        return format!("{value:.2}");
    }
    let mut digits = format!("{value:.0}");
    (1..digits.len()).rev().skip(2).step_by(3).for_each(|at| digits.insert(at, ','));
    digits
}

pub fn percent(value: f64) -> String {
    format!("{value:.2}%")
}

/// A summary in words, all but its waits. What has no figure is left out.
pub fn facts(of: &Summary) -> Vec<(&'static str, String)> {
    let pct = |value: Option<f64>| or_dash(value.map(percent));
    let (charged, free, capacity) =
        (amount(of.charged_gpu_hours), amount(of.free_gpu_hours), amount(of.capacity_gpu_hours));
    let occupancy = |all| {
        let (leased, gangs) = (pct(of.occupancy_allocated_pct), pct(of.occupancy_gangs_pct));
        format!("{}; by charged jobs {leased}; by gangs {gangs}", percent(all))
    };
    let owed = |(all, team)| {
        format!("{} delivered; the worst served is {team}, with {}", percent(all), pct(of.owed_worst_pct))
    };
    let lost = |grace| match of.lost_pct {
        None => format!("{} of the GPU time held, in stopping", percent(grace)),
        Some(all) => format!(
            "{} of the GPU time held: grace {}, restarts {}, work undone {}",
            percent(all),
            percent(grace),
            pct(of.lost_restart_pct),
            pct(of.lost_work_pct)
        ),
    };
    let promises = format!(
        "{} made, {} missed, {} of those with no fault",
        of.promises, of.promises_missed, of.promises_missed_no_fault
    );
    let idle =
        |(idle, stranded)| format!("{} on average while jobs waited; {} stranded", amount(idle), amount(stranded));
    let repairs = format!("{} begun, {} of them needing a person", of.repairs, of.repairs_needing_person);
    let facts = [
        ("GPU hours", Some(format!("{charged} charged and {free} free, of {capacity}"))),
        ("Occupancy", of.occupancy_pct.map(occupancy)),
        ("Owed hours", of.owed_pct.zip(of.owed_worst_team.as_ref()).map(owed)),
        ("Idle trays", of.idle_trays.zip(of.stranded_trays).map(idle)),
        ("Preemptions", Some(amount(of.preemptions as f64))),
        ("Lost", of.lost_grace_pct.map(lost)),
        ("Goodput", of.goodput.and_then(goodput::headline)),
        ("Jobs' GPU hours", of.goodput.map(goodput::split)),
        ("Goodput lost to", of.goodput.and_then(goodput::causes)),
        ("Promised starts", (of.promises > 0).then_some(promises)),
        ("Repairs", (of.repairs > 0).then_some(repairs)),
        ("Blocks used", of.blocks_ratio.map(|ratio| format!("{ratio:.3} times the fewest possible"))),
    ];
    facts.into_iter().filter_map(|(label, fact)| Some((label, fact?))).collect()
}

/// A table for people: its headings, and its rows.
pub type Grid = (Vec<&'static str>, Vec<Vec<String>>);

pub fn waits(of: &ClassWaits) -> Grid {
    let classes = [("all jobs", of.all), ("debug jobs", of.debug), ("gangs", of.gang), ("giants", of.giant)];
    let rows = classes.into_iter().map(|(name, waits)| {
        let times = [waits.p50_s, waits.p90_s, waits.p99_s, waits.max_s].map(|wait| or_dash(wait.map(duration)));
        [name.into(), amount(waits.jobs as f64)].into_iter().chain(times).collect()
    });
    (vec!["WAITS OF", "JOBS", "P50", "P90", "P99", "MAX"], rows.collect())
}

pub fn print(
    heading: impl IntoIterator<Item = (&'static str, String)>,
    summary: &Summary,
    sheet: &Sheet,
) -> io::Result<()> {
    table(&[], heading.into_iter().chain(facts(summary)).map(|(label, fact)| vec![label.into(), fact]))?;
    for (header, rows) in [waits(&summary.waits), sheet.to_grid()].into_iter().filter(|(_, rows)| !rows.is_empty()) {
        line("")?;
        table(&header, rows)?;
    }
    Ok(())
}

/// What each row is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Account,
    User,
    Size,
    Time,
}

/// Its name for programs; its heading for people, if they are shown it; how they are; and its value.
type Column = (&'static str, &'static str, fn(f64) -> String, fn(&Row) -> Option<f64>);

const USAGE: [Column; 5] = [
    ("charged_gpu_hours", "CHARGED GPU-H", amount, |row| Some(row.charged_gpu_hours)),
    ("free_gpu_hours", "FREE", amount, |row| Some(row.free_gpu_hours)),
    ("occupancy_pct", "OCCUPANCY", percent, |row| row.occupancy_pct),
    ("occupancy_allocated_pct", "", percent, |row| row.occupancy_allocated_pct),
    ("occupancy_gangs_pct", "", percent, |row| row.occupancy_gangs_pct),
];
const BUDGET: [Column; 3] = [
    ("budget_gpu_hours", "BUDGET", amount, |row| row.budget_gpu_hours),
    ("owed_gpu_hours", "OWED", amount, |row| row.owed_gpu_hours),
    ("delivered_gpu_hours", "DELIVERED", amount, |row| row.delivered_gpu_hours),
];
const TRAYS: [Column; 4] = [
    ("idle_trays", "IDLE TRAYS", amount, |row| row.idle_trays),
    ("stranded_trays", "STRANDED", amount, |row| row.stranded_trays),
    ("repairs", "REPAIRS", amount, |row| row.repairs.map(|count| count as f64)),
    ("repairs_needing_person", "NEEDED A PERSON", amount, |row| row.repairs_needing_person.map(|count| count as f64)),
];
const JOBS: [Column; 6] = [
    ("jobs", "JOBS", amount, |row| Some(row.waits.jobs as f64)),
    ("wait_p50_s", "WAIT P50", duration, |row| row.waits.p50_s),
    ("wait_p90_s", "P90", duration, |row| row.waits.p90_s),
    ("wait_p99_s", "", duration, |row| row.waits.p99_s),
    ("wait_max_s", "MAX", duration, |row| row.waits.max_s),
    ("preemptions", "PREEMPTED", amount, |row| Some(row.preemptions as f64)),
];
const MEASURED: [Column; 4] = [
    ("cpu_hours", "", amount, |row| row.usage.cpu_hours),
    ("gpu_busy_pct", "GPU BUSY", percent, |row| row.usage.gpu_busy_pct),
    ("idle_gpu_hours", "IDLE GPU-H", amount, |row| row.usage.idle_gpu_hours),
    ("energy_kwh", "", amount, |row| row.usage.energy_kwh),
];

/// Rows, and the columns that their kind has.
pub struct Sheet<'a> {
    name: (&'static str, &'static str),
    columns: Vec<Column>,
    rows: &'a [Row],
}

impl Sheet<'_> {
    pub fn new(kind: Kind, rows: &[Row]) -> Sheet<'_> {
        let (name, own): (_, &[Column]) = match kind {
            Kind::Account => (("account", "ACCOUNT"), &BUDGET),
            Kind::User => (("user", "USER"), &[]),
            Kind::Size => (("size", "SIZE"), &[]),
            Kind::Time => (("since", "FROM"), &TRAYS),
        };
        Sheet { name, columns: [&USAGE[..], own, &JOBS, &goodput::COLUMNS].concat(), rows }
    }

    /// Adds the columns that only a live cluster has.
    pub fn with_measured(mut self) -> Self {
        self.columns.extend(MEASURED);
        self
    }

    /// Without the columns that no row has a figure for.
    pub fn to_grid(&self) -> Grid {
        let is_shown =
            |(_, heading, _, value): &&Column| !heading.is_empty() && self.rows.iter().any(|row| value(row).is_some());
        let shown: Vec<&Column> = self.columns.iter().filter(is_shown).collect();
        let rows = self.rows.iter().map(|row| {
            let cells = shown.iter().map(|(.., format, value)| or_dash(value(row).map(format)));
            [name(row).to_owned()].into_iter().chain(cells).collect()
        });
        ([self.name.1].into_iter().chain(shown.iter().map(|column| column.1)).collect(), rows.collect())
    }

    pub fn to_json(&self) -> Value {
        // Counts stay whole numbers.
        let number = |value: f64| if value.fract() == 0.0 { Value::from(value as u64) } else { value.into() };
        let object = |row: &Row| {
            let name = Value::from(Some(row.name.as_str()).filter(|name| !name.is_empty()));
            let cells = self.columns.iter().map(|(key, .., value)| (*key, value(row).map(number).into()));
            [(self.name.0, name)].into_iter().chain(cells).collect::<Value>()
        };
        self.rows.iter().map(object).collect()
    }

    fn to_csv(&self) -> io::Result<Vec<u8>> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record([self.name.0].into_iter().chain(self.columns.iter().map(|column| column.0)))?;
        for row in self.rows {
            // A spreadsheet would run a name that looks like a formula.
            let guard = if row.name.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
            let cells =
                self.columns.iter().map(|(.., value)| value(row).map(|value| value.to_string()).unwrap_or_default());
            // It may also cut an unquoted one at a semicolon, and run what follows.
            csv.write_record(
                [format!("{guard}{}", rackem_text::printable(&row.name).replace(';', ";'"))].into_iter().chain(cells),
            )?;
        }
        csv.into_inner().map_err(|error| error.into_error())
    }

    pub fn print_csv(&self) -> io::Result<()> {
        io::stdout().write_all(&self.to_csv()?)
    }
}

pub fn name(row: &Row) -> &str {
    if row.name.is_empty() { "(no account)" } else { &row.name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_becomes_a_formula() {
        let rows =
            ["=1+1", "@a", "-b", "+c", "a;=1", "x,\"y", "ada"].map(|name| Row { name: name.into(), ..Row::default() });
        let csv = Sheet::new(Kind::User, &rows).to_csv().unwrap();
        let names: Vec<String> =
            csv::Reader::from_reader(&csv[..]).records().map(|row| row.unwrap()[0].into()).collect();
        assert_eq!(names, ["'=1+1", "'@a", "'-b", "'+c", "a;'=1", "x,\"y", "ada"]);
    }

    #[test]
    fn figures_are_as_exact_as_they_need_to_be() {
        assert_eq!([0.2, 119.0, 120.0, 7_199.0, 421_200.0].map(duration), ["0 s", "119 s", "2 min", "2.0 h", "117 h"]);
        assert_eq!([0.0, 7.0, 1.256, 123.4, 1_234_567.6].map(amount), ["0", "7", "1.26", "123", "1,234,568"]);
    }
}
