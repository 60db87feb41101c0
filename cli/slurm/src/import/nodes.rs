//! Slurm's nodes and node sets, and what each node's `node.toml` needs from `slurm.conf` and `gres.conf`.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rackem_text::{features, gpu_type};
use rackem_topology::{NodeName, hostlist};

use super::conf::Line;
use super::setting::{LeftOut, NO_COUNTERPART, Setting, list, number, table};

/// Over every hostlist and every use of a node set.
const MAX_NAMES: usize = 2_000_000;
const PROBED: &str = "each node's daemon finds its own hardware";
const ONLY_GPUS: &str = "whole GPUs are rackem's only generic resource";
const MIXED: &str = "a node has one GPU type, so these have none";

/// What the nodes of one line have.
#[derive(Clone, Default)]
struct Equipment {
    features: Vec<String>,
    gpus: u32,
    gpu_types: BTreeSet<String>,
}

struct Node {
    name: String,
    equipment: Rc<Equipment>,
    /// From `gres.conf`. Two are enough to show a mix.
    gres_types: BTreeSet<String>,
}

#[derive(Default)]
pub struct Nodes {
    nodes: Vec<Node>,
    by_name: BTreeMap<String, usize>,
    defaults: Equipment,
    sets: BTreeMap<String, Vec<String>>,
    names_seen: usize,
}

impl Equipment {
    fn set_features(&mut self, setting: &Setting, left_out: &mut LeftOut) {
        self.features.clear();
        for name in setting.items() {
            if features::check_feature(name).is_ok() && self.features.len() < features::MAX_FEATURES {
                self.features.push(name.to_owned());
            } else {
                left_out.item(setting, name, "a node has up to 64 features, of letters, digits and _-.:=+");
            }
        }
    }

    /// Each item is `NAME[:TYPE][:COUNT]`. `scontrol` adds sockets, as in `gpu:4(S:0,2)`, and writes none as `(null)`.
    fn set_gpus(&mut self, setting: &Setting, left_out: &mut LeftOut) {
        self.gpus = 0;
        self.gpu_types.clear();
        let bare = Setting { value: without_brackets(&setting.value).into(), ..setting.clone() };
        for item in bare.items() {
            let mut parts: Vec<&str> = item.split(':').collect();
            let count = parts.last().and_then(|last| last.parse::<u32>().ok());
            if count.is_some() {
                parts.pop();
            }
            let kind = match parts[..] {
                [name] if name.eq_ignore_ascii_case("gpu") => Some(None),
                [name, kind] if name.eq_ignore_ascii_case("gpu") => whole_gpu_type(kind).map(Some),
                _ => None,
            };
            let Some(kind) = kind else {
                left_out.item(setting, item, ONLY_GPUS);
                continue;
            };
            self.gpus = self.gpus.saturating_add(count.unwrap_or(1));
            if self.gpu_types.len() < 2 {
                self.gpu_types.extend(kind);
            }
        }
        if self.gpu_types.len() > 1 {
            left_out.note(setting, MIXED);
        }
    }
}

fn without_brackets(text: &str) -> String {
    let mut kept = String::new();
    let mut rest = text;
    while let Some((before, opened)) = rest.split_once('(')
        && let Some((_, after)) = opened.split_once(')')
    {
        kept.push_str(before);
        rest = after;
    }
    kept + rest
}

/// `None` for a MIG slice, such as `a100_1g.5gb`.
fn whole_gpu_type(text: &str) -> Option<String> {
    gpu_type::parse(text).ok().filter(|name| !(name.contains("g.") && name.contains("gb")))
}

impl Nodes {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    fn count_names(&mut self, count: usize, setting: &Setting) -> anyhow::Result<()> {
        self.names_seen += count;
        if self.names_seen > MAX_NAMES {
            return Err(setting.error(format!("the files name nodes more than the limit of {MAX_NAMES} times")));
        }
        Ok(())
    }

    fn with_feature(&mut self, feature: &str, setting: &Setting) -> anyhow::Result<Vec<String>> {
        self.count_names(self.nodes.len(), setting)?;
        let has_it = |node: &&Node| node.equipment.features.iter().any(|own| own == feature);
        Ok(self.nodes.iter().filter(has_it).map(|node| node.name.clone()).collect())
    }

    /// The nodes of a hostlist, in which a node set or `feature{NAME}` stands for its nodes. Each is given once.
    pub fn expand(&mut self, setting: &Setting) -> anyhow::Result<Vec<String>> {
        if setting.value.trim().is_empty() {
            return Ok(Vec::new());
        }
        if setting.is(&["all"]) {
            self.count_names(self.nodes.len(), setting)?;
            return Ok(self.nodes.iter().map(|node| node.name.clone()).collect());
        }
        let mut names = Vec::new();
        for name in hostlist::expand(&setting.value).map_err(|error| setting.error(error))? {
            let members = if let Some(feature) = name.strip_prefix("feature{").and_then(|rest| rest.strip_suffix('}')) {
                self.with_feature(feature, setting)?
            } else if let Some(members) = self.sets.get(&name) {
                members.clone()
            } else {
                name.parse::<NodeName>().map_err(|error| setting.error(error))?;
                vec![name]
            };
            self.count_names(members.len().max(1), setting)?;
            names.extend(members);
        }
        let mut seen = BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        Ok(names)
    }

    /// The hostlist of those of these names that no `NodeName` line has, if there are any.
    pub fn undefined(&self, names: &[String]) -> Option<String> {
        let undefined =
            Vec::from_iter(names.iter().map(String::as_str).filter(|name| !self.by_name.contains_key(*name)));
        (!undefined.is_empty()).then(|| hostlist::compress(undefined))
    }

    /// A `NodeName` line of `slurm.conf`.
    pub fn add(&mut self, line: &Line, left_out: &mut LeftOut) -> anyhow::Result<()> {
        let mut equipment = self.defaults.clone();
        for setting in &line.rest {
            match setting.name().as_str() {
                "feature" | "features" => equipment.set_features(setting, left_out),
                "gres" => equipment.set_gpus(setting, left_out),
                "state" if setting.is(&["unknown", "idle"]) => {}
                "state" | "reason" => left_out.setting(setting, "use `rackem node drain` once the node has joined"),
                "nodeaddr" | "nodehostname" => left_out.setting(setting, "set `address` in the node's node.toml"),
                "boards" | "corespersocket" | "cpus" | "procs" | "realmemory" | "sockets" | "socketsperboard"
                | "threadspercore" => left_out.setting(setting, PROBED),
                _ => left_out.setting(setting, NO_COUNTERPART),
            }
        }
        if line.head.is(&["default"]) {
            self.defaults = equipment;
            return Ok(());
        }
        let equipment = Rc::new(equipment);
        for name in self.expand(&line.head)? {
            if self.by_name.contains_key(&name) {
                left_out.note(&line.head, "an earlier line has some of these nodes, and it holds for them");
                continue;
            }
            self.by_name.insert(name.clone(), self.nodes.len());
            self.nodes.push(Node { name, equipment: equipment.clone(), gres_types: BTreeSet::new() });
        }
        Ok(())
    }

    /// A `NodeSet` line, once all nodes are known.
    pub fn add_set(&mut self, line: &Line, left_out: &mut LeftOut) -> anyhow::Result<()> {
        let mut members = Vec::new();
        for setting in &line.rest {
            match setting.name().as_str() {
                "nodes" => members.extend(self.expand(setting)?),
                "feature" if setting.value.contains(['&', '|', ',', '(']) => {
                    left_out.setting(setting, "only one feature is read, so list this set's nodes by hand");
                }
                "feature" => members.extend(self.with_feature(&setting.value, setting)?),
                _ => left_out.setting(setting, NO_COUNTERPART),
            }
        }
        self.sets.insert(line.head.value.to_string(), members);
        Ok(())
    }

    /// A line of `gres.conf`. As in Slurm, it describes GPUs that `slurm.conf` has counted, and adds none.
    pub fn add_gres(&mut self, line: &Line, left_out: &mut LeftOut) -> anyhow::Result<()> {
        let settings = || std::iter::once(&line.head).chain(&line.rest);
        let find = |name: &str| settings().find(|setting| setting.name() == name);
        if let Some(name) = find("name").filter(|name| !name.is(&["gpu"])) {
            left_out.item(name, &name.value, ONLY_GPUS);
            return Ok(());
        }
        if find("name").is_none() && find("autodetect").is_none() {
            left_out.setting(&line.head, "the line has no Name=, so it describes nothing");
            return Ok(());
        }
        for setting in settings().filter(|setting| !["name", "nodename", "type"].contains(&setting.name().as_str())) {
            left_out.setting(setting, PROBED);
        }
        let mut named = None;
        if let Some(nodes) = find("nodename") {
            let mut names = self.expand(nodes)?;
            if let Some(undefined) = self.undefined(&names) {
                left_out.item(nodes, &undefined, "no NodeName line of slurm.conf defines these nodes");
                names.retain(|name| self.by_name.contains_key(name));
                if names.is_empty() {
                    return Ok(());
                }
            }
            named = Some(names);
        }
        let Some(setting) = find("type") else { return Ok(()) };
        let Some(kind) = whole_gpu_type(&setting.value) else {
            left_out.item(setting, &setting.value, ONLY_GPUS);
            return Ok(());
        };
        let names = match named {
            Some(names) => names,
            None => self.expand(&Setting { value: "ALL".into(), ..setting.clone() })?,
        };
        let mut is_used = false;
        for name in names {
            let Some(&index) = self.by_name.get(&name) else { continue };
            let node = &mut self.nodes[index];
            if node.equipment.gpus == 0 {
                continue;
            }
            is_used = true;
            if node.gres_types.len() < 2 {
                node.gres_types.insert(kind.clone());
            }
            if !node.equipment.gpu_types.is_empty() && !node.equipment.gpu_types.contains(&kind) {
                left_out.item(setting, &setting.value, "slurm.conf gives these nodes another type");
            } else if node.equipment.gpu_types.is_empty() && node.gres_types.len() > 1 {
                left_out.item(setting, &setting.value, MIXED);
            }
        }
        if !is_used {
            left_out.item(setting, &setting.value, "slurm.conf gives these nodes no GPUs");
        }
        Ok(())
    }

    /// The keys for `node.toml`, each set of them with the hostlist of the nodes that need it.
    pub fn settings(&self) -> Vec<(String, toml::Table)> {
        let mut groups = BTreeMap::<(&[String], u32, Option<&String>), Vec<&str>>::new();
        for Node { name, equipment, gres_types } in &self.nodes {
            let types = if equipment.gpu_types.is_empty() { gres_types } else { &equipment.gpu_types };
            let kind = types.first().filter(|_| types.len() == 1);
            groups.entry((equipment.features.as_slice(), equipment.gpus, kind)).or_default().push(name.as_str());
        }
        let mut settings = Vec::new();
        for ((features, gpus, kind), names) in groups {
            let mut keys = table([]);
            if !features.is_empty() {
                keys.insert("features".into(), list(features));
            }
            if gpus > 0 {
                keys.insert("gpus".into(), number(gpus));
            }
            if let Some(kind) = kind {
                keys.insert("gpu_type".into(), kind.as_str().into());
            }
            if !keys.is_empty() {
                settings.push((hostlist::compress(names), keys));
            }
        }
        settings.sort_by(|one, other| one.0.cmp(&other.0));
        settings
    }
}
