//! A fabric as it is cabled, and the `switchSelector` that says which of it counts.

use std::collections::{BTreeMap, BTreeSet};

use rackem_text::excerpt;
use rackem_topology::NodeName;
use regex::RegexSet;

use super::clos;
use crate::identity::Directory;
use crate::{Error, Instance, Member, Params, Result};

const MAX_PATTERN_BYTES: usize = 16 << 10;

/// Switches by id.
#[derive(Default)]
pub struct Fabric(BTreeMap<String, Switch>);

#[derive(Default)]
pub struct Switch {
    /// What a selector may know it by, besides its id.
    pub names: BTreeSet<String>,
    /// What Slurm's files call it, if not by its id.
    pub shown: Option<String>,
    /// The source says that it has switches below it.
    pub is_above: bool,
    pub hosts: BTreeSet<String>,
    pub peers: BTreeSet<String>,
}

pub struct SwitchSelector {
    /// If it has any patterns, hosts count only on the switches that match.
    include: RegexSet,
    /// The switches that match are not there at all.
    exclude: RegexSet,
}

impl SwitchSelector {
    pub fn from_params(params: &Params) -> Result<SwitchSelector> {
        let selector = params.table("switchSelector")?;
        let patterns = |key: &str| {
            let one = |_| selector.text(key).map(|pattern| Some(Vec::from_iter(pattern)));
            let patterns: Vec<String> = selector.get(key).or_else(one)?.unwrap_or_default();
            if patterns.concat().len() > MAX_PATTERN_BYTES {
                return Err(Error::invalid(format!("{key} has more than the limit of {MAX_PATTERN_BYTES} bytes")));
            }
            let wrong = |error: regex::Error| Error::invalid(excerpt(&error.to_string(), 300)).within(key);
            RegexSet::new(patterns).map_err(wrong)
        };
        let both = || Ok(SwitchSelector { include: patterns("include")?, exclude: patterns("exclude")? });
        both().map_err(|error: Error| error.within("switchSelector"))
    }

    fn matches(patterns: &RegexSet, id: &str, switch: &Switch) -> bool {
        patterns.is_match(id) || switch.names.iter().any(|name| patterns.is_match(name))
    }

    pub fn keeps(&self, id: &str, switch: &Switch) -> bool {
        !Self::matches(&self.exclude, id, switch)
    }

    pub fn counts_hosts(&self, id: &str, switch: &Switch) -> bool {
        self.keeps(id, switch) && (self.include.is_empty() || Self::matches(&self.include, id, switch))
    }
}

impl Fabric {
    pub fn switch(&mut self, id: &str) -> &mut Switch {
        self.0.entry(id.into()).or_default()
    }

    pub fn switches(&self) -> impl Iterator<Item = (&str, &Switch)> {
        self.0.iter().map(|(id, switch)| (id.as_str(), switch))
    }

    pub fn link(&mut self, one: &str, other: &str) {
        if one != other {
            self.switch(one).peers.insert(other.into());
            self.switch(other).peers.insert(one.into());
        }
    }

    /// Passes over a name that no node can have, or that every machine has before it is set up.
    pub fn attach(&mut self, switch: &str, host: &str) {
        let is_name = host.parse::<NodeName>().is_ok() && host.split('.').next() != Some("localhost");
        self.switch(switch).hosts.extend(is_name.then(|| host.into()));
    }

    /// Adds another subnet, or another look at the same one.
    pub fn absorb(&mut self, other: Fabric) {
        for (id, Switch { names, hosts, peers, .. }) in other.0 {
            let switch = self.switch(&id);
            switch.names.extend(names);
            switch.hosts.extend(hosts);
            switch.peers.extend(peers);
        }
    }

    /// What the fabric calls each of `wanted`, if it has it on a selected switch.
    pub fn find(&self, selector: &SwitchSelector, wanted: &[Member]) -> Vec<Option<String>> {
        let selected = self.switches().filter(|(id, switch)| selector.counts_hosts(id, switch));
        let hosts: BTreeSet<_> = selected.flat_map(|(_, switch)| &switch.hosts).collect();
        let hosts: Vec<_> =
            hosts.into_iter().map(|host| Instance { id: host.clone(), ..Instance::default() }).collect();
        let directory = Directory::new(&hosts, wanted);
        wanted.iter().map(|member| directory.find(member).map(|host| host.id.clone())).collect()
    }

    /// Every host with its tiers. It fails if there are none, or none of `wanted`.
    pub fn instances(&self, selector: &SwitchSelector, wanted: &[Member]) -> Result<Vec<Instance>> {
        let found: BTreeSet<String> = self.find(selector, wanted).into_iter().flatten().collect();
        let instances = clos::place_hosts(self, selector, &found);
        match (instances.first(), wanted.first()) {
            (None, _) if self.0.values().any(|switch| !switch.hosts.is_empty()) => {
                Err(Error::invalid("switchSelector leaves no switch with hosts, of the subnets that were seen"))
            }
            (None, _) => Err(Error::upstream("no switch has a host with a name")),
            (Some(host), Some(member)) if found.is_empty() => Err(Error::invalid(format!(
                "the fabric has none of the nodes: it has names such as {}, and they have names such as {}",
                host.id,
                excerpt(&member.node, 80)
            ))),
            _ => Ok(instances),
        }
    }
}
