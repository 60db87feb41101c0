//! Short names for switches whose ids are too long to read, numbered as Topograph numbers them.

use std::collections::BTreeMap;

use crate::Instance;

/// Sorts the instances from the top of the fabric down, and names each switch `switch.<tier>.<n>`, both from 1.
pub(crate) fn number_switches(instances: &mut [Instance]) {
    fn downward(instance: &Instance) -> impl Iterator<Item = &str> {
        instance.tiers.iter().rev().map(|tier| tier.id.as_str())
    }
    instances.sort_by(|a, b| downward(a).cmp(downward(b)).then_with(|| a.id.cmp(&b.id)));
    let (mut names, mut counts) = (BTreeMap::new(), BTreeMap::<usize, usize>::new());
    for (level, tier) in instances.iter_mut().flat_map(|instance| instance.tiers.iter_mut().enumerate()) {
        let name = names.entry(tier.id.clone()).or_insert_with(|| {
            let count = counts.entry(level).and_modify(|count| *count += 1).or_insert(1);
            format!("switch.{}.{count}", level + 1)
        });
        tier.name = Some(name.clone());
    }
}
