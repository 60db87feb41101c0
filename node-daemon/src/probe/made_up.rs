//! Made-up GPUs. They are idle, unless a file in their `state` folder says otherwise.

use std::collections::BTreeMap;

use crate::settings::MadeUp;

/// Holds a percentage.
pub const BUSY: &str = "busy";

impl MadeUp {
    fn state(&self, name: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.state.as_ref()?.join(name)).ok()?.trim().to_owned())
    }

    pub(super) fn utilisation(&self, node: &str) -> BTreeMap<String, u32> {
        let percent = self.state(BUSY).and_then(|text| text.parse().ok()).unwrap_or(0);
        (0..self.gpus).map(|minor| (format!("GPU-{node}-{minor}"), percent)).collect()
    }
}
