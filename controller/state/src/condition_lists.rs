//! Dependencies on several jobs, each kept once for all of a user's jobs that have it.
//!
//! A target's end changes the lists that name it, and no job. A job is written only when its list is decided.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::Serialize;

use crate::gates::Finding;
use crate::{After, Dependency, Fate, Job, JobId, Prerequisite, State, Target};

/// How many lists with the same first condition are compared with a new one. A miss costs only a second copy.
const CANDIDATES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ListId(pub u64);

/// One list, as a snapshot has it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ConditionList {
    pub id: ListId,
    pub user: String,
    pub left: Dependency,
}

#[derive(Debug, Clone, PartialEq)]
struct List {
    user: String,
    open: OrdSet<Prerequisite>,
    /// The dependency, without its open conditions.
    rest: Dependency,
}

impl List {
    fn left(&self) -> Dependency {
        Dependency { open: self.open.iter().copied().collect(), ..self.rest }
    }

    fn is(&self, user: &str, dependency: &Dependency) -> bool {
        self.user == user
            && self.rest == Dependency { open: Vec::new(), ..*dependency }
            && self.open.len() == dependency.open.len()
            && self.open.iter().eq(&dependency.open)
    }

    fn conditions_on(&self, target: Target, after: After) -> impl Iterator<Item = Prerequisite> {
        let first = Prerequisite { after, target, array: None, index: None };
        self.open.range(first..).take_while(move |one| (one.after, one.target) == (after, target)).copied()
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ConditionLists {
    lists: OrdMap<ListId, Arc<List>>,
    /// The lists that have each open condition.
    naming: OrdMap<(Target, After), OrdSet<ListId>>,
    /// Each list's jobs, with whether they have finished.
    jobs: OrdSet<(ListId, bool, JobId)>,
    /// The open conditions in each user's lists that have an unfinished job.
    held: OrdMap<String, usize>,
}

/// A list's condition that a fate decides or changes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Told {
    list: ListId,
    after: After,
    target: Target,
}

/// A list that has no open condition any more.
pub(crate) struct Decided {
    pub id: ListId,
    /// `None` if the dependency is met.
    pub left: Option<Arc<Dependency>>,
}

impl ConditionLists {
    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    pub fn left(&self, id: ListId) -> Option<Dependency> {
        self.lists.get(&id).map(|list| list.left())
    }

    pub fn len_of(&self, id: ListId) -> usize {
        self.lists.get(&id).map_or(0, |list| list.open.len())
    }

    pub fn held_by(&self, user: &str) -> usize {
        self.held.get(user).copied().unwrap_or(0)
    }

    pub fn held_by_all(&self) -> usize {
        self.held.values().sum()
    }

    pub fn naming(&self, target: Target, after: After) -> impl DoubleEndedIterator<Item = ListId> {
        self.naming.get(&(target, after)).into_iter().flatten().copied()
    }

    /// The unfinished come first.
    fn first_member(&self, id: ListId) -> Option<&(ListId, bool, JobId)> {
        self.jobs.get_next(&(id, false, JobId(0))).filter(|(list, ..)| *list == id)
    }

    pub fn jobs_of(&self, id: ListId) -> impl Iterator<Item = JobId> {
        self.jobs.range((id, false, JobId(0))..=(id, true, JobId(u64::MAX))).map(|(.., job)| *job)
    }

    /// Whether it has an unfinished job, and so counts against its user's limit.
    pub fn is_held(&self, id: ListId) -> bool {
        self.first_member(id).is_some_and(|(_, has_finished, _)| !has_finished)
    }

    /// The user's list that is equal to this dependency.
    pub fn find(&self, user: &str, dependency: &Dependency) -> Option<ListId> {
        let first = dependency.open.first()?;
        let mut newest = self.naming(first.target, first.after).rev().take(CANDIDATES);
        newest.find(|id| self.lists.get(id).is_some_and(|list| list.is(user, dependency)))
    }

    pub fn insert(&mut self, ConditionList { id, user, left }: ConditionList) {
        left.open.iter().for_each(|one| self.index(one, id));
        let rest = Dependency { open: Vec::new(), ..left };
        self.lists.insert(id, Arc::new(List { user, open: left.open.into_iter().collect(), rest }));
        self.count(id, 0);
    }

    fn index(&mut self, one: &Prerequisite, id: ListId) {
        self.naming.entry((one.target, one.after)).or_default().insert(id);
    }

    /// What the list adds to its user's holding.
    fn weight(&self, id: ListId) -> usize {
        if self.is_held(id) { self.len_of(id) } else { 0 }
    }

    /// The list's weight has changed from `before`.
    fn count(&mut self, id: ListId, before: usize) {
        let after = self.weight(id);
        let Some(list) = self.lists.get(&id).filter(|_| after != before) else { return };
        match self.held.get_mut(&list.user) {
            Some(held) if *held + after > before => *held = *held + after - before,
            Some(_) => drop(self.held.remove(&list.user)),
            None => drop(self.held.insert(list.user.clone(), after)),
        }
    }

    /// A job has come, changed or gone. A list goes with its last job.
    pub fn follow(&mut self, old: Option<&Job>, new: Option<&Job>) {
        let entry = |job: &Job| Some((job.dependency.as_ref()?.list?, job.state.is_finished(), job.id));
        let (old, new) = (old.and_then(entry), new.and_then(entry));
        if old == new {
            return;
        }
        if let Some(entry @ (id, ..)) = new {
            let before = self.weight(id);
            self.jobs.insert(entry);
            self.count(id, before);
        }
        if let Some(entry @ (id, ..)) = old {
            let before = self.weight(id);
            self.jobs.remove(&entry);
            self.count(id, before);
            if self.first_member(id).is_none() {
                self.remove(id);
            }
        }
    }

    fn remove(&mut self, id: ListId) {
        let Some(list) = self.lists.remove(&id) else { return };
        for key in list.open.iter().map(|one| (one.target, one.after)) {
            let Some(naming) = self.naming.get_mut(&key) else { continue };
            naming.remove(&id);
            if naming.is_empty() {
                self.naming.remove(&key);
            }
        }
    }

    /// Takes in these fates. The caller must write the jobs of each list that is decided.
    pub fn learn(&mut self, fates: &BTreeMap<Target, Fate>) -> Vec<Decided> {
        let mut told = Vec::new();
        for (target, fate) in fates {
            for after in After::ALL.into_iter().filter(|after| fate.tells(*after)) {
                let lists = self.naming.remove(&(*target, after)).unwrap_or_default();
                told.extend(lists.iter().map(|id| Told { list: *id, after, target: *target }));
            }
        }
        told.sort_unstable();
        told.chunk_by(|a, b| a.list == b.list).filter_map(|told| self.tell(told, fates)).collect()
    }

    /// `told` is of one list.
    fn tell(&mut self, told: &[Told], fates: &BTreeMap<Target, Fate>) -> Option<Decided> {
        let id = told.first()?.list;
        let list = self.lists.get(&id)?;
        let open: Vec<Prerequisite> = match told.len() == list.open.len() {
            true => list.open.iter().copied().collect(),
            false => told.iter().flat_map(|one| list.conditions_on(one.target, one.after)).collect(),
        };
        let part = Dependency { open, ..list.rest };
        let learnt = match part.examine(|target| fates.get(&target).copied()) {
            Finding::Remains(learnt) => learnt,
            decisive => return Some(Decided { id, left: decisive.left().map(Arc::new) }),
        };
        let rest = Dependency { open: Vec::new(), unmet: learnt.unmet, ..list.rest };
        if part.open.len() == list.open.len() && learnt.open.is_empty() {
            return Some(Decided { id, left: rest.learn(|_| None).map(Arc::new) });
        }

        let before = self.weight(id);
        let list = Arc::make_mut(self.lists.get_mut(&id)?);
        list.rest = rest;
        for one in &part.open {
            list.open.remove(one);
        }
        list.open.extend(learnt.open.iter().copied());
        learnt.open.iter().for_each(|one| self.index(one, id));
        self.count(id, before);
        None
    }

    pub fn iter(&self) -> impl Iterator<Item = ConditionList> {
        self.lists.iter().map(|(id, list)| ConditionList { id: *id, user: list.user.clone(), left: list.left() })
    }
}

impl State {
    /// What is left of the job's dependency, with every open condition.
    pub fn dependency_of(&self, job: &Job) -> Option<Arc<Dependency>> {
        let own = job.dependency.as_ref()?;
        Some(own.list.and_then(|id| self.condition_lists.left(id)).map_or_else(|| own.clone(), Arc::new))
    }

    /// The first of [`State::dependency_of`]'s open conditions, at no cost.
    pub fn first_condition(&self, job: &Job) -> Option<Prerequisite> {
        let own = job.dependency.as_ref()?;
        let list = own.list.and_then(|id| self.condition_lists.lists.get(&id));
        list.map_or(own.open.first(), |list| list.open.get_min()).copied()
    }

    /// The job as people are shown it: with its open conditions in place of the list that it shares.
    pub fn in_full(&self, job: &Arc<Job>) -> Arc<Job> {
        match job.dependency.as_ref().is_some_and(|own| own.list.is_some()) {
            true => Arc::new(Job { dependency: self.dependency_of(job), ..Job::clone(job) }),
            false => job.clone(),
        }
    }
}
