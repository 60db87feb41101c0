//! Providers that read the labels of Kubernetes nodes.

use super::Open;
use crate::Tier;
use crate::kubernetes::names::Labels;

pub const ALL: &[(&str, Open)] = &[];

const CRUSOE_LABELS: [&str; 2] = ["crusoe.ai/pod.id", "crusoe.ai/ib.partition.id"];

pub(super) fn crusoe_tiers(labels: &Labels) -> Vec<Tier> {
    match CRUSOE_LABELS.map(|key| labels.get(key).filter(|value| !value.is_empty())) {
        [Some(pod), Some(partition)] => [pod.as_str(), partition.as_str(), "crusoe"],
        _ => ["cpu-pod", "cpu-partition", "crusoe"],
    }
    .map(Tier::from)
    .into()
}
