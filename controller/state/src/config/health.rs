//! The `[health]` table: limits on repairs, and how long gangs wait on faults and stalls.

use rackem_text::Span;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{a_second_or_more, zero_or_a_second_or_more};
use crate::limits;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// A warning drains no node of a block that has this many under repair.
    pub drains_per_block: u32,
    /// The same for the cluster, rounded up.
    #[serde(deserialize_with = "up_to::<100, _>")]
    pub drains_percent: u32,
    /// A node that has had this many within `repair_window` gets no more.
    #[serde(deserialize_with = "up_to::<{ limits::REPAIRS_COUNTED }, _>")]
    pub max_repairs: u32,
    #[serde(deserialize_with = "a_second_or_more")]
    pub repair_window: Span,
    /// From the order to run the hook until the checks must pass.
    #[serde(deserialize_with = "a_second_or_more")]
    pub repair_timeout: Span,
    /// How long a gang keeps its surviving nodes while it finds no replacement.
    #[serde(deserialize_with = "Span::unambiguous")]
    pub keep_gang: Span,
    /// The default of `--stall-timeout`. Zero is none.
    #[serde(deserialize_with = "zero_or_a_second_or_more")]
    pub stall_timeout: Span,
    /// A node that the cluster has not had before is drained until an operator resumes it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub join_drained: bool,
}

impl Default for Health {
    fn default() -> Health {
        Health {
            drains_per_block: 2,
            drains_percent: 5,
            max_repairs: 3,
            repair_window: Span::days(7),
            repair_timeout: Span::minutes(30),
            keep_gang: Span::minutes(10),
            stall_timeout: Span::minutes(10),
            join_drained: false,
        }
    }
}

fn up_to<'de, const MOST: u32, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    let number = u32::deserialize(from)?;
    if number > MOST { Err(de::Error::custom(format!("{number} is above the maximum of {MOST}"))) } else { Ok(number) }
}
