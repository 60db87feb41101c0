//! What can be done to a made-up tray. Each fault is a change to a file that the daemon reads or runs.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rackem_disk::Survive;

use crate::gpus;
use crate::hardware::{self, INFINIBAND, INFINIBAND_DOWN};
use rackem_supervisor::folder::entries;

pub(super) const GPU_STATE: &str = "gpus";
pub(super) const KERNEL_LOG: &str = "kmsg";
pub(super) const IMEX_CTL: &str = "nvidia-imex-ctl";
pub const REPAIR_HOOK: &str = "repair";
pub(super) const REBOOT_PROGRAM: &str = "reboot";
/// Folders of scripts, which cost no process while they are empty.
pub(super) const SCRIPTS: [&str; 6] = ["prolog", "epilog", "stall", "checks/fault", "checks/warning", "checks/fatal"];
const INJECTED: &str = "injected";
pub const REPAIR_MODE: &str = "repair-mode";

#[derive(Debug, Clone, Copy)]
pub enum Fault<'a> {
    Busy {
        percent: u8,
    },
    Xid {
        number: u32,
        detail: &'a str,
    },
    /// `lost`, `missing`, `remap-pending`, `remap-failed`, `needs-reset`, `stray-process` or `memory-held`, which befalls the last GPU.
    Gpu(&'a str),
    /// `joining`, `failed`, `unhealthy`, `degraded`, `split` or `zero-uuid`.
    Fabric(&'a str),
    Clique(u32),
    /// It joins the NVLink fabric of the rack with this number.
    Rack(u32),
    DriverHangs,
    Unkillable,
    ImexDown,
    ImexHangs,
    /// `cut-off` from its peers, or its tool is `missing`.
    Imex(&'a str),
    PortDown,
    /// A script in this one of the folders fails.
    Script(&'a str),
    /// `fails`, `useless` or `reboots`. With any other word the hook mends.
    Repair(&'a str),
}

pub(crate) fn write_script(path: &Path, body: &str) -> io::Result<()> {
    rackem_disk::replace_with(path, Survive::Crash, |file| {
        file.get_ref().set_permissions(PermissionsExt::from_mode(0o755))?;
        write!(file, "#!/bin/sh\n{body}\n")
    })
}

/// Makes the files of a tray that is well. The faults that it has, it keeps.
pub(super) fn install(stand_ins: &Path) -> io::Result<()> {
    SCRIPTS.iter().chain([&GPU_STATE]).try_for_each(|name| fs::create_dir_all(stand_ins.join(name)))?;
    let mend = format!(
        "find {GPU_STATE} -type f ! -name {} -delete; rm -f {IMEX_CTL} */{INJECTED} checks/*/{INJECTED}; \
         ln -sfn ../{}/{INFINIBAND} {INFINIBAND}",
        gpus::BUSY,
        hardware::FOLDER
    );
    let hook = format!(
        "cd \"${{0%/*}}\" || exit\n\
         printf '%s %s\\n' \"$RACKEM_REPAIR_ID\" \"$RACKEM_REPAIR_CAUSE\" >> repairs.log\n\
         mode=$(cat {REPAIR_MODE} 2>/dev/null)\n\
         [ \"$mode\" = fails ] && {{ echo 'a made-up failure'; exit 1; }}\n\
         [ \"$mode\" = useless ] || {{ {mend}; }}\n\
         [ \"$mode\" != reboots ] || exit {}",
        rackem_node_daemon::repair::REBOOTING
    );
    if !stand_ins.join(INFINIBAND).exists() {
        hardware::connect_ports(stand_ins, INFINIBAND)?;
    }
    write_script(&stand_ins.join(REBOOT_PROGRAM), "echo asked >> \"${0%/*}/reboots.log\"")?;
    write_script(&stand_ins.join(REPAIR_HOOK), &hook)
}

pub fn inject(stand_ins: &Path, fault: Fault) -> io::Result<()> {
    let write = |path: &Path, text: &str| rackem_disk::replace(path, Survive::Crash, text.as_bytes());
    let state = |name: &str, text: &str| write(&stand_ins.join(GPU_STATE).join(name), text);
    match fault {
        Fault::Busy { percent } => state(gpus::BUSY, &percent.to_string()),
        Fault::Xid { number, detail } => {
            let path = stand_ins.join(KERNEL_LOG);
            let sequence = fs::read(&path)?.iter().filter(|byte| **byte == b'\n').count();
            let (micros, detail) = (rackem_supervisor::uptime_ms() * 1_000, rackem_text::printable(detail));
            let record = format!("4,{sequence},{micros},-;NVRM: Xid (PCI:0008:01:00): {number}, {detail}\n");
            fs::File::options().append(true).open(path)?.write_all(record.as_bytes())
        }
        Fault::Gpu(harm) => state(gpus::GPU, harm),
        Fault::Fabric(trouble) => state(gpus::FABRIC, trouble),
        Fault::Clique(clique) => state(gpus::CLIQUE, &clique.to_string()),
        Fault::Rack(rack) => state(gpus::CLUSTER, &super::cluster_uuid(rack)),
        Fault::DriverHangs => state(gpus::DRIVER, ""),
        Fault::Unkillable => state(gpus::UNKILLABLE, ""),
        Fault::ImexDown => write_script(&stand_ins.join(IMEX_CTL), "echo UNAVAILABLE"),
        Fault::ImexHangs => write_script(&stand_ins.join(IMEX_CTL), "exec sleep 60"),
        Fault::Imex(trouble) => state(gpus::IMEX, trouble),
        Fault::PortDown => hardware::connect_ports(stand_ins, INFINIBAND_DOWN),
        Fault::Script(folder) => {
            write_script(&stand_ins.join(folder).join(INJECTED), "echo 'a made-up failure'; exit 1")
        }
        Fault::Repair(mode) => write(&stand_ins.join(REPAIR_MODE), mode),
    }
}

/// Undoes all but Xids, which have happened.
pub fn clear(stand_ins: &Path) -> io::Result<()> {
    hardware::connect_ports(stand_ins, INFINIBAND)?;
    let scripts = SCRIPTS.iter().map(|folder| stand_ins.join(folder).join(INJECTED));
    let others = [IMEX_CTL, REPAIR_MODE].map(|name| stand_ins.join(name));
    let removed = entries(&stand_ins.join(GPU_STATE)).chain(scripts).chain(others).map(fs::remove_file);
    removed.filter(|result| !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)).collect()
}
