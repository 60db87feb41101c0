//! Tells rackem, from inside a job, how far its training has got.
//!
//! Each call appends one line to a file in memory. It needs no [`crate::Client`], no runtime and no controller, so it
//! never waits. Outside a job it gives an error of the kind `NotFound`, and training can ignore any error.
//!
//! ```
//! for step in 1..=100 {
//!     // Train.
//!     let _ = rackem_client::progress::step_done(step);
//! }
//! ```

use std::fs::File;
use std::io::{self, Write};

use rackem_proto::PROGRESS_VARIABLE;

/// Says that this step is done.
pub fn step_done(step: u64) -> io::Result<()> {
    append(&format!("{step}\n"))
}

/// Says that the job could now resume from this step.
pub fn checkpoint_saved(step: u64) -> io::Result<()> {
    append(&format!("{step} checkpoint\n"))
}

fn append(line: &str) -> io::Result<()> {
    let outside = || io::Error::new(io::ErrorKind::NotFound, format!("{PROGRESS_VARIABLE} is set only inside a job"));
    let path = std::env::var_os(PROGRESS_VARIABLE).ok_or_else(outside)?;
    let written = File::options().append(true).open(&path).and_then(|mut file| file.write_all(line.as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot write to {}: {error}", path.display())))
}
