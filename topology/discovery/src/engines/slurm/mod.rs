//! Slurm's `topology.conf` and `topology.yaml`.

use super::Open;

pub const ALL: &[(&str, Open)] = &[];
