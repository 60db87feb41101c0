//! What can be done to a made-up tray.

use std::fs;
use std::path::Path;

use rackem_disk::Survive;

use super::GPU_STATE;
use crate::probe::made_up::BUSY;

/// Has the tray's GPUs report this utilisation.
pub fn set_busy(stand_ins: &Path, percent: u8) -> std::io::Result<()> {
    rackem_disk::replace(&stand_ins.join(GPU_STATE).join(BUSY), Survive::Crash, percent.to_string().as_bytes())
}

pub fn clear(stand_ins: &Path) -> std::io::Result<()> {
    crate::folder::entries(&stand_ins.join(GPU_STATE)).try_for_each(fs::remove_file)
}
