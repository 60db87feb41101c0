//! Plots over time.

use rackem_accounting::{Grouping, Query, Record, Row};
use rackem_state::{Span, Time};

use super::plot::{Plot, TOP, WIDTH, round_steps, tick};

const POINTS: u64 = 240;
const LEFT: f64 = 48.0;
const RIGHT: f64 = WIDTH - 20.0;
/// The steps that the time axis may have, in seconds, short of multiples of 100 days.
const STEPS: [u64; 13] = [1, 10, 60, 300, 900, 3_600, 10_800, 21_600, 86_400, 172_800, 432_000, 864_000, 2_592_000];

/// A class, a label, and the height at each time. Later layers are drawn over earlier ones.
type Layer = (&'static str, &'static str, fn(&Row) -> Option<f64>);

pub struct Series {
    rows: Vec<Row>,
    warm: Time,
    end: Time,
}

impl Series {
    pub fn of(record: &Record, warm: Time) -> Series {
        let cuts = (1..POINTS).map(|point| Time(record.end.0 / 1_000 * point / POINTS * 1_000)).collect();
        Series { rows: Query::new(record, Time(0), record.end).rows(&Grouping::Time(cuts)), warm, end: record.end }
    }

    pub fn occupancy(&self) -> String {
        let layers: [Layer; 3] = [
            ("pale", "free (lease 0)", |row| row.occupancy_pct),
            ("strong", "charged", |row| row.occupancy_allocated_pct),
            ("mark", "gangs", |row| row.occupancy_gangs_pct),
        ];
        self.draw("Occupancy over time", 220.0, 100.0, "%", &layers)
    }

    pub fn idle_trays(&self) -> String {
        let most = self.rows.iter().filter_map(|row| row.idle_trays).fold(1.0, f64::max);
        let layers: [Layer; 2] =
            [("pale", "idle", |row| row.idle_trays), ("strong", "stranded", |row| row.stranded_trays)];
        self.draw("Idle and stranded trays over time", 130.0, most, "", &layers)
    }

    fn draw(&self, description: &str, height: f64, most: f64, unit: &str, layers: &[Layer]) -> String {
        let (mut plot, bottom, (step, steps)) = (Plot::default(), TOP + height, round_steps(most));
        let x = |at: Time| LEFT + (RIGHT - LEFT) * at.0 as f64 / self.end.0.max(1) as f64;
        let y = |value: f64| bottom - height * value / (step * f64::from(steps));
        for value in (0..=steps).map(|i| step * f64::from(i)) {
            plot.line("rule", (LEFT, y(value)), (RIGHT, y(value)));
            plot.text("", (LEFT - 8.0, y(value)), "end", &format!("{}{unit}", tick(value)));
        }
        let least = self.end.0 / 1_000 / 12;
        let every = STEPS.into_iter().find(|step| *step > least).unwrap_or(least.next_multiple_of(8_640_000));
        for at in (0..=self.end.0).step_by(every as usize * 1_000).map(Time) {
            plot.line("rule", (x(at), bottom), (x(at), bottom + 5.0));
            plot.text(
                "",
                (x(at), bottom + 14.0),
                "middle",
                &if at.0 == 0 { "0".into() } else { Span(at.0).to_string() },
            );
        }

        let ends = || self.rows.iter().skip(1).map(|row| row.since).chain([self.end]);
        for (class, _, value) in layers {
            let levels =
                self.rows.iter().zip(ends()).map(|(row, end)| (x(row.since), x(end), y(value(row).unwrap_or(0.0))));
            if *class == "mark" {
                plot.path(class, levels.map(|(from, to, level)| ((from + to) / 2.0, level)));
            } else {
                let outline = levels.flat_map(|(from, to, level)| [(from, level), (to, level)]);
                plot.path(class, [(LEFT, bottom)].into_iter().chain(outline).chain([(x(self.end), bottom)]));
            }
        }
        if self.warm > Time(0) {
            plot.bar("veil", (LEFT, x(self.warm)), TOP - 1.0, height + 1.0);
            plot.text("name", ((LEFT + x(self.warm)) / 2.0, TOP + 12.0), "middle", "warm-up");
        }
        plot.legend(LEFT, false, &layers.iter().map(|(class, label, _)| (*class, *label)).collect::<Vec<_>>());
        plot.finish(description, bottom + 26.0)
    }
}
