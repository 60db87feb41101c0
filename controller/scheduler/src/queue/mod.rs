//! The waiting jobs, and their order within a team.

mod class;
mod index;
mod own_priority;
mod walk;

pub(crate) use class::{ClassKey, Group, JobClass, cools_at};
pub(crate) use index::{Arrival, ClassId, Queue};
pub(crate) use walk::{Cursor, Walk};
