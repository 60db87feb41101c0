//! An attempt's private `TMPDIR`: the supervisor makes it, and the daemon removes it.
//!
//! ```text
//! /tmp/rackem-NODE-RANDOM/tmp
//! ```
//!
//! The outer folder is the daemon's, so its user cannot put anything else in its place. The path is short
//! because programs put sockets below it, and a socket's path can have only 107 bytes.

use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rackem_proto::node as pb;

pub const VARIABLE: &str = "TMPDIR";
pub const PREFIX: &str = "rackem-";
pub const INNER: &str = "tmp";

pub fn path(plan: &pb::Plan) -> Option<PathBuf> {
    Some(Path::new(plan.temporary_folder.as_ref()?).join(INNER))
}

/// Whether the path lies in some attempt's folder, on this node or another.
pub fn is_an_attempts(path: &Path) -> bool {
    let is_number = |text: &str| text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_outer = |folder: &Path| {
        let numbers = folder.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX)?.split_once('-'));
        numbers.is_some_and(|(node, random)| is_number(node) && is_number(random))
    };
    path.ancestors().any(|inner| inner.ends_with(INNER) && inner.parent().is_some_and(is_outer))
}

/// Gives a lock that marks the folder as in use, for a daemon that starts and for `systemd-tmpfiles`.
pub fn create(plan: &pb::Plan, owner: Option<&pb::Account>) -> anyhow::Result<Option<File>> {
    let Some((outer, inner)) = plan.temporary_folder.as_ref().zip(path(plan)) else { return Ok(None) };
    let make = || {
        DirBuilder::new().mode(0o700).create(outer)?;
        let lock = File::open(outer)?;
        lock.lock()?;
        DirBuilder::new().mode(0o700).create(&inner)?;
        chown(&inner, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
        lock.set_permissions(Permissions::from_mode(0o711))?;
        std::io::Result::Ok(Some(lock))
    };
    make().with_context(|| format!("cannot create the job's {VARIABLE} in {outer}"))
}
