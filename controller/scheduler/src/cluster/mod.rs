//! The cluster as the scheduler sees it: indexes of the state, which decide nothing.

mod capacity;
pub(crate) mod jobs;
mod nodes;
mod running;
mod snapshot;
mod table;
mod terrain;
mod timeline;

pub use capacity::Capacity;
pub(crate) use capacity::Changes;
pub(crate) use nodes::NodeInfo;
pub(crate) use running::{Running, RunningJob, Tier};
pub(crate) use snapshot::{Snapshot, closing, start_margin};
pub(crate) use table::NodeId;
pub(crate) use terrain::{Kind, Terrain, Unit};
pub(crate) use timeline::{Candidate, Delays, Owner, Purpose, Timeline, Window};
