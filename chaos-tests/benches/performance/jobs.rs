//! The jobs that both schedulers are given, and callers that keep one busy.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use rackem_client::Submission;
use rackem_client::api::JobKind;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub const TRAYS: u32 = 18;
pub const CALLERS: usize = 512;
pub const EMPTY_SCRIPT: &str = "#!/bin/sh\n";

/// An empty batch script on whole nodes.
#[derive(Debug, Clone, Copy)]
pub struct Job {
    pub nodes: u32,
    pub minutes: u32,
}

impl Job {
    pub const TRIVIAL: Job = Job { nodes: 1, minutes: 60 };

    /// The same for the same number: 1 to 128 nodes, for 1 to 24 hours.
    pub fn mixed(number: usize) -> Job {
        const SIZES: [u32; 12] = [1, 1, 1, 1, 2, 2, 4, 8, 16, 32, 64, 128];
        let mut random = StdRng::seed_from_u64(number as u64);
        Job { nodes: SIZES[random.random_range(0..SIZES.len())], minutes: 60 * random.random_range(1..=24) }
    }

    pub fn segment(self) -> Option<u32> {
        Some(self.nodes.min(16)).filter(|size| *size > 1)
    }

    pub fn submission(self) -> Submission {
        let limit = Duration::from_secs(u64::from(self.minutes) * 60);
        let mut submission = Submission::new(["bench"]).nodes(self.nodes).time_limit(limit);
        submission.spec.segment = self.segment();
        submission.spec.set_kind(JobKind::Batch);
        submission.spec.output = "/dev/null".into();
        submission.environment.script = EMPTY_SCRIPT.into();
        submission.environment.slurm = true;
        submission
    }
}

pub fn node_name(rack: u32, tray: u32) -> String {
    format!("r{rack}t{tray:02}")
}

#[derive(Clone, Copy)]
pub enum Extent {
    Calls(usize),
    Seconds(u64),
}

/// Each caller makes its next call when its last is answered. A call is given its number. Gives the calls a second.
pub async fn drive(callers: usize, extent: Extent, call: impl AsyncFn(usize) -> Result<()>) -> Result<f64> {
    let (start, made) = (Instant::now(), Cell::new(0));
    let goes_on = || match extent {
        Extent::Calls(count) => made.get() < count,
        Extent::Seconds(seconds) => start.elapsed().as_secs() < seconds,
    };
    let caller = async |_| {
        while goes_on() {
            call(made.replace(made.get() + 1)).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..callers).map(&caller)).await?;
    Ok(made.get() as f64 / start.elapsed().as_secs_f64())
}
