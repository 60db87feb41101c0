//! The node's InfiniBand and RoCE ports. NCCL passes over one that is not active, and says nothing.

use std::path::Path;

use rackem_supervisor::folder::entries;

use crate::health::board::{Finding, Verdict};

pub const CHECK: &str = "rdma";

pub struct Port {
    /// Such as `mlx5_2/1`.
    pub name: String,
    /// Such as `ACTIVE`, `INIT` or `DOWN`.
    state: String,
    has_link: bool,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state.starts_with("ACTIVE")
    }
}

/// Virtual functions come and go, and are left out.
pub fn ports(devices: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for device in entries(devices).filter(|device| !device.join("device/physfn").exists()) {
        for port in entries(&device.join("ports")) {
            // Such as `4: ACTIVE`.
            let word = |file| {
                let text = std::fs::read_to_string(port.join(file)).unwrap_or_default();
                text.rsplit(':').next().unwrap_or_default().trim().to_owned()
            };
            let name = [&device, &port].map(|path| path.file_name().unwrap_or_default().to_string_lossy()).join("/");
            ports.push(Port { name, state: word("state"), has_link: word("phys_state") == "LinkUp" });
        }
    }
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    ports
}

/// A port that has never been active may be meant not to be, so only the number of active ones tells.
pub fn judge(ports: &[Port], stated: Option<u32>, most_seen: u32, once_active: &[String]) -> Option<Finding> {
    let active = ports.iter().filter(|port| port.is_active()).count() as u32;
    let linked = ports.iter().filter(|port| port.has_link).count() as u32;
    let (expected, why) = stated.map_or((most_seen, "it once had"), |stated| (stated, "node.toml expects"));
    let (verdict, expected, why) = match stated {
        _ if active < expected && usable_links(ports, expected, once_active) < expected => {
            (Verdict::CutOff, expected, why)
        }
        // The links are up, so the cause is the subnet manager, which no repair of the node mends.
        _ if active < expected => (Verdict::Standalone, expected, why),
        None if active < linked => (Verdict::Advice, linked, "have a link"),
        _ => return None,
    };
    let lost = name_lost(ports, (expected - active) as usize, once_active);
    Some(verdict.of(CHECK, format_args!("only {active} of the {expected} RDMA ports that {why} are active{lost}")))
}

/// The link of a port that has never been active counts only in the place of an expected port that has not been seen.
fn usable_links(ports: &[Port], expected: u32, once_active: &[String]) -> u32 {
    let linked = ports.iter().filter(|port| port.has_link);
    let (used, unused): (Vec<_>, Vec<_>) = linked.partition(|port| once_active.contains(&port.name));
    let unseen = (expected as usize).saturating_sub(once_active.len());
    (used.len() + unused.len().min(unseen)) as u32
}

/// Leaves out the ports that are merely unused, where those can be told from the `lacking` ones.
fn name_lost(ports: &[Port], lacking: usize, once_active: &[String]) -> String {
    let mut lost = Vec::from_iter(ports.iter().filter(|port| !port.is_active()));
    let is_used = |port: &&Port| port.has_link || once_active.contains(&port.name);
    if lost.iter().copied().filter(is_used).count() >= lacking {
        lost.retain(is_used);
    }
    let states = Vec::from_iter(lost.iter().map(|port| format!("{} is {}", port.name, port.state))).join(", ");
    match lost.len() {
        0 => String::new(),
        named if named > lacking => format!("; {lacking} of these should be: {states}"),
        _ => format!("; {states}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a node that should have two active ports. Its ports are named `0`, `1` and so on.
    fn verdict(states: &[&str], once_active: &[&str]) -> Option<Verdict> {
        let port = |(number, state): (usize, &&str)| Port {
            name: number.to_string(),
            state: state.to_string(),
            has_link: *state != "DOWN",
        };
        let ports = Vec::from_iter(states.iter().enumerate().map(port));
        let once_active = Vec::from_iter(once_active.iter().map(ToString::to_string));
        judge(&ports, Some(2), 2, &once_active).map(|finding| finding.verdict)
    }

    #[test]
    fn an_unused_port_with_a_link_hides_no_dead_cable() {
        assert_eq!(verdict(&["ACTIVE", "ACTIVE", "INIT"], &["0", "1"]), None);
        assert_eq!(verdict(&["ACTIVE", "DOWN", "INIT"], &["0", "1"]), Some(Verdict::CutOff));
        assert_eq!(verdict(&["ACTIVE", "INIT", "INIT"], &["0", "1"]), Some(Verdict::Standalone));
    }

    #[test]
    fn a_lost_subnet_manager_is_no_dead_cable_after_a_boot_or_a_move_to_another_port() {
        assert_eq!(verdict(&["INIT", "INIT", "DOWN"], &[]), Some(Verdict::Standalone));
        assert_eq!(verdict(&["INIT", "DOWN", "INIT"], &["0", "1", "2"]), Some(Verdict::Standalone));
    }
}
