//! The repair hook that comes with rackem.

use std::process::Command;

use serde_json::Value;

use super::docker::source;
use super::hosts::*;
use crate::harness::*;

const TRAY: &str = "r1t02";

/// On a site that the install guide has set up.
pub fn a_failed_tray_returns_by_itself(hosts: &Hosts) {
    let fail = r#"printf '#!/bin/sh\necho "$*" >>/run/smi\n' >/usr/bin/nvidia-smi; chmod +x /usr/bin/nvidia-smi
                  echo '3,1,1,-;NVRM: Xid (PCI:0008:01:00): 48, An uncorrectable double bit error' >>/dev/kmsg"#;
    hosts.run("root", TRAY, fail);
    let calls = || Ran::of(&mut hosts.shell("root", TRAY, "cat /run/smi")).stdout;
    until("the hook resets the GPUs", || (calls() == "--gpu-reset\n-q\n").then_some(()));
    until("the tray is ready again", || {
        let nodes: Value = hosts.run("ada", "login1", "rackem nodes --json").parse().unwrap();
        nodes.as_array()?.iter().any(|node| node["name"] == TRAY && node["state"] == "ready").then_some(())
    });
}

/// Runs the hook with stand-ins for the programs that act. Gives its status, and what it asked of them.
fn repair(checks: &[&str], smi: &str) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    let log = r#"echo "$*" >>calls"#;
    let systemctl = format!(r#"case $1 in is-active) [ "$3" = nvidia-imex ] ;; *) {log} ;; esac"#);
    let script = r#"printf '#!/bin/sh\n%s\n' "$1" >systemctl; printf '#!/bin/sh\n%s\n' "$2" >nvidia-smi
                    chmod +x systemctl nvidia-smi; touch calls; ln -s /usr/bin/cut /usr/bin/grep /usr/bin/timeout .
                    PATH=$PWD exec "$0""#;
    let troubles = Vec::from_iter(checks.iter().map(|check| format!("fatal\t{check}\tgpu\n"))).concat();
    let mut command = Command::new("sh");
    command.args(["-ec", script]).arg(source("deploy/repair")).args([systemctl, format!("{log}; {smi}")]);
    let status = Ran::of(command.env("RACKEM_TROUBLES", troubles).current_dir(&folder)).status;
    (status, std::fs::read_to_string(folder.path().join("calls")).unwrap().trim().replace('\n', ", "))
}

#[test]
fn the_hook_tries_the_mildest_remedy_that_fits() {
    let reset = "stop nvidia-imex, --gpu-reset, start nvidia-imex";
    assert_eq!(repair(&["xid 48"], "echo GPU Recovery Action : None"), (0, format!("{reset}, -q")));
    assert_eq!(repair(&["gpu"], "echo GPU Recovery Action : Reboot"), (75, format!("{reset}, -q, reboot")));
    assert_eq!(repair(&["memory"], "exit 1"), (75, format!("{reset}, reboot")));
    assert_eq!(repair(&["xid 48", "xid 79"], "true"), (75, "reboot".into()));
    assert_eq!(repair(&[], "true"), (75, "reboot".into()));
    assert_eq!(repair(&["imex"], "true"), (0, "restart nvidia-imex".into()));
    assert_eq!(repair(&["check gpu", "epilog"], "true"), (1, String::new()));
}
