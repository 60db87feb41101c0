//! How far a simulation has come, on standard error.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use crate::figures::duration;
use rackem_console::show;

const REDRAW: Duration = Duration::from_millis(100);
/// A log gets a line each time that this many more percent are done.
const STEP: u64 = 25;

pub struct Progress {
    /// Ends each line, to tell one policy's run from another's.
    suffix: String,
    on_terminal: bool,
    began: Instant,
    drawn: Option<Instant>,
    steps_told: u64,
}

impl Progress {
    pub fn new(suffix: String) -> Progress {
        Progress { suffix, on_terminal: io::stderr().is_terminal(), began: Instant::now(), drawn: None, steps_told: 0 }
    }

    pub fn show(&mut self, done_s: u64, total_s: u64) {
        let percent = (100 * done_s).checked_div(total_s).unwrap_or(100);
        let (began, suffix) = (self.began, &self.suffix);
        let text = || {
            let [total, taken] = [total_s as f64, began.elapsed().as_secs_f64()].map(duration);
            format!("rackem: simulated {percent}% of {total} in {taken}{suffix}")
        };
        if self.on_terminal && self.drawn.is_none_or(|drawn| drawn.elapsed() >= REDRAW) {
            self.drawn = Some(Instant::now());
            let _ = write!(io::stderr(), "\r{}\x1b[K", text());
        } else if !self.on_terminal && percent / STEP > self.steps_told {
            self.steps_told = percent / STEP;
            show::note(text());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
