//! The commands about users and their Unix groups.

use crate::UnixGroup;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetUserDisabled {
    pub user: String,
    pub disabled: bool,
}

/// Replaces the members of these groups, and forgets the groups that the configuration does not name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetUnixGroups {
    pub groups: Vec<UnixGroup>,
}
