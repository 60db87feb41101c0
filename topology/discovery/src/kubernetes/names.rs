//! The label and annotation keys that Topograph uses, and how any text becomes a name that Kubernetes accepts.

use std::collections::{BTreeMap, BTreeSet};

use rackem_text::excerpt;

use crate::{Error, Instance, Params, Result, hash};

pub type Labels = BTreeMap<String, String>;

/// Followed by the tier's number, from 0 for the leaf.
pub const TIER_LABEL: &str = "fabric.topograph.run/tier-";
pub const DOMAIN_LABEL: &str = "accelerator.topograph.run/domain";
pub const SUB_DOMAIN_LABEL: &str = "accelerator.topograph.run/sub-domain";
pub const REGION_LABEL: &str = "topology.kubernetes.io/region";
pub const INSTANCE_ANNOTATION: &str = "topograph.run/instance";
pub const REGION_ANNOTATION: &str = "topograph.run/region";
/// The annotations that give a model file's domains.
pub const MODEL_DOMAIN: &str = "accelerator.topology.test/domain";
pub const MODEL_SUB_DOMAIN: &str = "accelerator.topology.test/sub-domain";
pub const NO_REGION: &str = "none";

/// Of a label's value, and of the last part of a key.
pub const MAX_VALUE_BYTES: usize = 63;
const MAX_NAME_BYTES: usize = 253;

fn is_word(text: &str, inside: impl Fn(char) -> bool) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_end) && text.ends_with(is_end) && text.chars().all(inside)
}

fn is_value(text: &str) -> bool {
    text.len() <= MAX_VALUE_BYTES && is_word(text, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether an object may have this name.
pub fn is_name(text: &str) -> bool {
    let inside = |c| matches!(c, 'a'..='z' | '0'..='9' | '-');
    text.len() <= MAX_NAME_BYTES && text.split('.').all(|part| is_word(part, inside))
}

pub fn check_key(key: &str) -> Result<()> {
    match key.split_once('/').map_or_else(|| is_value(key), |(prefix, name)| is_name(prefix) && is_value(name)) {
        true => Ok(()),
        false => Err(Error::invalid(format!("{:?} is not a key that Kubernetes allows", excerpt(key, 100)))),
    }
}

pub fn check_distinct_keys<'a>(keys: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = BTreeSet::new();
    keys.into_iter().try_for_each(|key| match seen.insert(key) {
        true => check_key(key),
        false => Err(Error::invalid(format!("the key {key} is used twice"))),
    })
}

/// A parameter that names a namespace or an object, which only the operator may choose.
pub fn guarded_name(params: &Params, key: &str) -> Result<Option<String>> {
    match params.guarded::<String>(key)?.filter(|name| !name.is_empty()) {
        Some(name) if !is_name(&name) => {
            Err(Error::invalid(format!("{key}: {:?} is not a name that Kubernetes allows", excerpt(&name, 100))))
        }
        name => Ok(name),
    }
}

/// A parameter that names a label to read.
pub fn label_key(params: &Params, key: &str) -> Result<Option<String>> {
    let label = params.text(key)?;
    label.as_deref().map(check_key).transpose().map_err(|error| error.within(key))?;
    Ok(label)
}

/// The label that has a node's NVLink domain.
pub fn clique_key(params: &Params) -> Result<String> {
    let key = label_key(&params.table("accelerator")?.table("kubernetesLabel")?, "key");
    Ok(key.map_err(|error| error.within("accelerator.kubernetesLabel"))?.unwrap_or("nvidia.com/gpu.clique".into()))
}

/// At most `limit` bytes: the runs of letters and digits, in lower case, joined by dashes.
pub fn slug(text: &str, limit: usize) -> String {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut slug = if words.is_empty() { "value".into() } else { words.join("-").to_lowercase() };
    slug.truncate(limit);
    slug.trim_end_matches('-').into()
}

/// A legal name and label value that resembles `text`, and differs for texts that differ.
pub fn stand_in(text: &str) -> String {
    format!("{}-{:016x}", slug(text, MAX_VALUE_BYTES - 17), hash(text))
}

pub fn label_value(text: &str) -> String {
    match text.len() {
        // As Topograph does, so that a site's labels survive the move.
        length if length > MAX_VALUE_BYTES => format!("x{:x}", hash(text)),
        length if length == 0 || is_value(text) => text.into(),
        _ => stand_in(text),
    }
}

/// An instance's domain and sub-domain under their keys, as the provider spells them.
pub fn domains(instance: &Instance) -> impl Iterator<Item = (String, &str)> {
    let both = [(DOMAIN_LABEL, &instance.domain), (SUB_DOMAIN_LABEL, &instance.sub_domain)];
    both.into_iter().filter_map(|(key, value)| Some((key.into(), value.as_deref()?)))
}

/// An instance's place, as labels with the usual keys.
pub fn topology_labels(instance: &Instance) -> Labels {
    let tiers = instance.tiers.iter().enumerate().map(|(level, tier)| (format!("{TIER_LABEL}{level}"), &*tier.id));
    tiers.chain(domains(instance)).map(|(key, value)| (key, label_value(value))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_long_value_is_hashed_as_topograph_does() {
        let long = "S3very-very-long-id-to-check-label-value-limits-of-63-characters";
        assert_eq!(label_value(long), "xf946c4acef2d5939");
        assert_eq!(label_value(&long[1..]), long[1..]);
    }

    proptest::proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]
        #[test]
        fn values_are_legal_and_stay_distinct(a in "[aA1._;/ é-]{1,70}", b in "[a;:]{1,3}", c in "[a;:]{1,3}") {
            assert!(is_value(&label_value(&a)) && is_name(&stand_in(&a)));
            assert_eq!(label_value(&b) == label_value(&c), b == c);
        }
    }
}
