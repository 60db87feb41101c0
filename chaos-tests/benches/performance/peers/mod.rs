//! The systems that rackem is measured against.

pub mod etcd;
pub mod slurm;
