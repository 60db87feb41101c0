//! Which starts of its own, and of its peers, a store has seen.
//!
//! Raft is safe only if no member forgets. A controller whose store was replaced by an earlier copy,
//! or by the empty one from `cluster init`, cannot tell by itself, but its peers have met a start
//! that it has no record of.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::store::{self as pb, Run};
use tokio::sync::watch;

use super::{RUNS, must, remedy};

const RUNS_KEPT: usize = 100;
pub const REMOVED: &str = "it has been removed from the cluster";

pub struct Runs {
    folder: PathBuf,
    name: String,
    /// Apart from `current`, so that a stalled disk holds up no reader.
    saving: Mutex<()>,
    current: watch::Sender<pb::Runs>,
}

/// Whether a store with this `history` is the one that was `met`, or a later state of it.
pub fn continues(history: &[Run], met: Option<Run>) -> bool {
    met.is_none_or(|met| history.contains(&met) || history.first().is_some_and(|oldest| met.number < oldest.number))
}

impl Runs {
    pub(super) fn open(folder: &Path, name: &str) -> anyhow::Result<Runs> {
        let runs = match record::load(&folder.join(RUNS)) {
            Err(error) if error.is_not_found() => pb::Runs::default(),
            loaded => loaded.context(RUNS)?,
        };
        Ok(Runs {
            folder: folder.to_owned(),
            name: name.to_owned(),
            saving: Mutex::new(()),
            current: watch::Sender::new(runs),
        })
    }

    fn change(&self, edit: impl FnOnce(&mut pb::Runs)) {
        let _alone = self.saving.lock().expect("a panic stops the process");
        let mut runs = self.current.borrow().clone();
        edit(&mut runs);
        if runs != *self.current.borrow() {
            must(
                &self.folder,
                RUNS,
                record::save(&self.folder.join(RUNS), Survive::PowerCut, &runs).map_err(Into::into),
            );
            self.current.send_replace(runs);
        }
    }

    /// Records this start, before any peer can hear of it.
    pub fn begin(&self) {
        self.change(|runs| {
            let number = runs.own.last().map_or(1, |last| last.number + 1);
            runs.own.push(Run { number, nonce: rand::random() });
            runs.own.drain(..runs.own.len().saturating_sub(RUNS_KEPT));
        });
    }

    pub fn own(&self) -> Vec<Run> {
        self.current.borrow().own.clone()
    }

    pub fn nonce(&self) -> u64 {
        self.current.borrow().own.last().map_or(0, |run| run.nonce)
    }

    pub fn met(&self, id: u64) -> Option<Run> {
        self.current.borrow().met.get(&id).copied()
    }

    /// Records the peer's latest start, if its store is the one that was met before. It blocks.
    pub fn meet(&self, id: u64, history: &[Run]) -> bool {
        let mut known = history.last().is_some_and(|latest| self.met(id) == Some(*latest));
        if let Some(latest) = history.last().filter(|_| !known) {
            self.change(|runs| {
                known = continues(history, runs.met.get(&id).copied());
                runs.met.extend(known.then_some((id, *latest)));
            });
        }
        known
    }

    /// Why this store must not take part, and what to do, if it has been retired.
    pub fn retirement(&self) -> Option<String> {
        let why = self.current.borrow().retired.clone()?;
        let address = if why == REMOVED { "=HOST" } else { "" };
        Some(format!("{why}. {}", remedy(&self.folder, &format!("{}{address}", self.name))))
    }

    /// Stops this controller, now and at every later start.
    pub fn retire(&self, why: &str) -> ! {
        self.change(|runs| runs.retired = Some(why.to_owned()));
        crate::fatal(self.retirement().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_state_of_the_same_store_continues_it() {
        let run = |number, nonce| Run { number, nonce };
        let history = [run(4, 40), run(5, 50)];
        assert!(
            [None, Some(run(3, 30)), Some(run(4, 40)), Some(run(5, 50))].iter().all(|met| continues(&history, *met))
        );
        assert!(!continues(&history, Some(run(5, 51))) && !continues(&history, Some(run(6, 60))));
    }
}
