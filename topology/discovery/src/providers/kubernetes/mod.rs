//! Providers that read the labels of Kubernetes nodes.

use super::Open;

pub const ALL: &[(&str, Open)] = &[];
