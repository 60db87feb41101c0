//! An attempt's part of its node, by which it shares what no job asks for: room for output, and process ids.

use rackem_proto::node as pb;

/// Those of a node's attempts add up to 1 at most.
#[derive(Debug, Clone, Copy)]
pub struct Portion(f64);

impl Portion {
    pub const WHOLE: Portion = Portion(1.0);

    /// The mean of its parts of the CPUs and of the GPUs.
    pub fn new(launch: &pb::Launch, node: &pb::Inventory) -> Portion {
        let cpus = f64::from(launch.cpus) / f64::from(node.cpus.max(1));
        let gpus = if node.gpus.is_empty() { cpus } else { launch.gpus.len() as f64 / node.gpus.len() as f64 };
        Portion(cpus.midpoint(gpus).min(1.0))
    }

    pub fn of(self, whole: u64) -> u64 {
        (whole as f64 * self.0) as u64
    }
}
