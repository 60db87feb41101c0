//! The keys and values that PMI's ranks share, and the barrier that makes them visible.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use prost::Message;
use rackem_proto::node::{PmiPairs, RankRun};
use tokio::sync::watch;

use super::VALUE_BYTES;
use crate::world::World;

pub struct Store {
    known: RefCell<BTreeMap<String, String>>,
    /// Put here since the last barrier.
    new: RefCell<PmiPairs>,
    on_node: watch::Sender<BTreeMap<String, String>>,
    entered: Cell<usize>,
    passed: watch::Sender<()>,
}

impl Store {
    pub fn new(world: &World) -> Store {
        let runs = world.setup.ranks.iter().flat_map(|ranks| &ranks.runs);
        let runs = String::from_iter(runs.map(|RankRun { first, nodes, each }| format!(",({first},{nodes},{each})")));
        // Without it, ranks find their neighbours by their host names.
        let mapping = Some(format!("(vector{runs})")).filter(|text| text.len() < VALUE_BYTES);
        let facts = [("PMI_process_mapping", mapping), ("universeSize", Some(world.places.len().to_string()))];
        let known = BTreeMap::from_iter(facts.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        let (new, on_node, entered, passed) = Default::default();
        Store { known: known.into(), new, on_node, entered, passed }
    }

    pub fn put(&self, (key, value): (String, String)) {
        self.known.borrow_mut().insert(key.clone(), value.clone());
        self.new.borrow_mut().pairs.insert(key, value);
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.known.borrow().get(key).cloned()
    }

    pub fn put_on_node(&self, (key, value): (String, String)) {
        self.on_node.send_modify(|all| _ = all.insert(key, value));
    }

    pub async fn get_on_node(&self, key: &str, waits: bool) -> Option<String> {
        let mut changes = self.on_node.subscribe();
        changes.wait_for(|all| !waits || all.contains_key(key)).await.ok()?.get(key).cloned()
    }

    /// The last local rank to enter exchanges for them all.
    pub async fn barrier(&self, world: &World) -> anyhow::Result<()> {
        self.entered.set(self.entered.get() + 1);
        if self.entered.get() < world.local.len() {
            return Ok(self.passed.subscribe().changed().await?);
        }
        let all = world.gather(b"pmi".into(), Vec::new(), self.new.take().encode_to_vec()).await?;
        self.known.borrow_mut().extend(PmiPairs::decode(&all[..])?.pairs);
        self.entered.set(0);
        self.passed.send_replace(());
        Ok(())
    }
}
