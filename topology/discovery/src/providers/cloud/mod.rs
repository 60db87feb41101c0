//! Providers that ask a cloud's API.

mod metadata;

pub use metadata::Identity;

use super::Open;

pub const ALL: &[(&str, Open)] = &[];

/// A cloud whose metadata service tells an instance its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    Aws,
    Gcp,
    Nebius,
    Nscale,
    Oci,
}
