//! Whether ssh into this node is confined to jobs.

use std::path::Path;

use rackem_node_daemon::ssh::setup::{Confinement, inspect};

use super::report::Report;

pub fn check(report: &mut Report, folder: &Path) {
    match inspect(folder) {
        Ok(Confinement::NoServer) => report.skip("ssh", "there is no sshd"),
        Ok(Confinement::Off) => report.warn(
            "ssh",
            "a user who logs in with ssh is outside any sandbox, and can use every GPU",
            "run `rackem ssh enable --admins NAMES`",
        ),
        Ok(Confinement::On { admins, user_managers }) if user_managers.is_empty() => {
            report.ok("ssh", format_args!("it is confined to jobs, except for {admins}"));
        }
        Ok(Confinement::On { user_managers, .. }) => report.warn(
            "ssh",
            "a user's own systemd is still running, outside any sandbox",
            format_args!("systemctl stop {}", user_managers.join(" ")),
        ),
        Err(error) => report.fail("ssh", error, "mend that, and run `rackem ssh enable --admins NAMES` again"),
    }
}
