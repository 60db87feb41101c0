//! The systems that rackem is measured against.

pub mod etcd;
pub mod nomad;
pub mod slurm;

use anyhow::Result;

use crate::processes::Daemon;

/// A peer with three members, of which one leads.
pub trait Replicated {
    fn members(&mut self) -> &mut [Daemon];
    fn start_member(&self, place: usize) -> Result<Daemon>;
    /// Its place, once every member answers and knows of one.
    async fn leader(&self) -> Result<usize>;
    /// One durable write, through this member.
    async fn write(&self, place: usize) -> Result<()>;
}
