//! Providers that read Topograph's model files: `test` and the `-sim` names.

use super::Open;

pub const ALL: &[(&str, Open)] = &[];
