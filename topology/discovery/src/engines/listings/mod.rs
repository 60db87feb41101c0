//! Engines that list the instances: Topograph's instance JSON, KWOK nodes, and the model itself.

use super::Open;

pub const ALL: &[(&str, Open)] = &[];
