//! Engines that write to a Kubernetes API server: node labels, NFD resources and Slinky's ConfigMap.

use super::Open;

pub const ALL: &[(&str, Open)] = &[];
