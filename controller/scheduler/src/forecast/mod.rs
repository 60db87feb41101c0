//! What a pass has left: each job's reservation or obstacle, the teams' order, and the nodes that are set aside.
//!
//! It never changes, so any number of readers share one with no lock, and all of them tell the same story.

mod caps;
mod earmarks;
mod prospect;
mod reasons;
mod record;
mod strays;
mod survey;

pub use earmarks::Earmark;
pub use prospect::Prospect;
pub use reasons::Reasons;
pub use record::Forecast;
pub use survey::{Fit, Survey, Tray};
