//! Providers that ask the network itself: InfiniBand, NetQ and NMX.

use super::Open;

pub const ALL: &[(&str, Open)] = &[];
