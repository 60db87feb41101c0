//! On an attempt's first node: numbers its steps, lays them out, and knows what each has taken. Pure.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::api::{StepLayout, StepNode, StepShape};
use rackem_proto::node::{Allot, Room};
use rackem_text::count;

pub const STEPS: usize = 100_000;
pub const STEPS_AT_ONCE: usize = 4_096;
const TASKS_PER_NODE: u32 = 256;
/// How many steps a reason names.
const NAMED: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Layout(StepLayout),
    /// Other steps have what it needs.
    Wait(String),
    Refused(String),
}

/// On one node. The GPUs are a set of places.
#[derive(Debug, Clone, Copy, Default)]
struct Taken {
    cpus: u32,
    gpus: u64,
}

/// The nodes, and what is taken on each.
type Seats = (Vec<StepNode>, Vec<Taken>);

struct Live {
    layout: StepLayout,
    /// For each node of the layout. Empty for a step that overlaps.
    taken: Vec<Taken>,
    ends_job: bool,
}

pub struct Ledger {
    names: Vec<String>,
    rooms: Vec<Room>,
    taken: Vec<Taken>,
    live: BTreeMap<String, Live>,
    over: BTreeSet<String>,
    next: u32,
}

impl Ledger {
    pub fn new(names: Vec<String>, mut rooms: Vec<Room>) -> Ledger {
        rooms.resize(names.len(), Room::default());
        Ledger {
            taken: vec![Taken::default(); names.len()],
            names,
            rooms,
            live: BTreeMap::new(),
            over: BTreeSet::new(),
            next: 0,
        }
    }

    pub fn find(&self, key: &str) -> Option<StepLayout> {
        self.live.get(key).map(|live| live.layout.clone())
    }

    /// Of the steps that have begun and not been vacated.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.live.keys()
    }

    pub fn allot(&mut self, ask: &Allot) -> Answer {
        if let Some(layout) = self.find(&ask.key) {
            return Answer::Layout(layout);
        }
        let laid_out = match &ask.shape {
            _ if ask.only_find => Err("there is no such step".into()),
            _ if self.over.contains(&ask.key) => Err("the step was stopped, because its caller stayed away".into()),
            _ if self.over.len() >= STEPS => Err(format!("an attempt can have at most {STEPS} steps")),
            _ if self.live.len() >= STEPS_AT_ONCE => Err(format!("at most {STEPS_AT_ONCE} steps can run at once")),
            Some(shape) => self.lay_out(shape, ask),
            None => Ok(Some(Default::default())),
        };
        let (nodes, taken) = match laid_out {
            Ok(Some(found)) => found,
            Ok(None) => return Answer::Wait(self.obstacle()),
            Err(cause) => return Answer::Refused(cause),
        };
        for (node, part) in nodes.iter().zip(&taken) {
            let all = &mut self.taken[node.node_rank as usize];
            (all.cpus, all.gpus) = (all.cpus + part.cpus, all.gpus | part.gpus);
        }
        // One with no tasks only holds a session, and takes no number.
        let layout = StepLayout { step: self.next, nodes };
        self.next += u32::from(ask.shape.is_some());
        self.live.insert(ask.key.clone(), Live { layout: layout.clone(), taken, ends_job: ask.ends_job });
        Answer::Layout(layout)
    }

    /// Gives the step's layout and whether it ends the job, if it had begun and not ended. It never begins now.
    pub fn vacate(&mut self, key: String) -> Option<(StepLayout, bool)> {
        let live = self.live.remove(&key);
        if live.is_some() || self.over.len() < STEPS {
            self.over.insert(key);
        }
        let Live { layout, taken, ends_job } = live?;
        for (node, part) in layout.nodes.iter().zip(taken) {
            let all = &mut self.taken[node.node_rank as usize];
            (all.cpus, all.gpus) = (all.cpus - part.cpus, all.gpus & !part.gpus);
        }
        Some((layout, ends_job))
    }

    fn obstacle(&self) -> String {
        let takers = self.live.values().filter(|live| !live.taken.is_empty()).map(|live| live.layout.step);
        let numbers = Vec::from_iter(BTreeSet::from_iter(takers).iter().take(NAMED + 1).map(u32::to_string));
        let (noun, more) =
            (if numbers.len() == 1 { "step" } else { "steps" }, if numbers.len() > NAMED { " and more" } else { "" });
        let named = numbers[..numbers.len().min(NAMED)].join(", ");
        format!("the CPUs or GPUs that it needs are taken ({noun} {named}{more}); one that overlaps does not wait")
    }

    /// The places that the step may have, those that it must, and how many nodes and tasks it has.
    fn measure(&self, shape: &StepShape, ask: &Allot) -> Result<(Vec<usize>, BTreeSet<usize>, u32, u32), String> {
        let places: BTreeMap<&String, usize> =
            self.names.iter().filter(|_| !ask.nodelist.is_empty()).zip(0..).collect();
        let find = |name| places.get(name).copied().ok_or_else(|| format!("{name} is not one of the job's nodes"));
        let mut named: BTreeSet<usize> = ask.nodelist.iter().map(find).collect::<Result<_, _>>()?;
        let excluded = BTreeSet::from_iter(&ask.exclude);
        if let Some(both) = ask.nodelist.iter().find(|name| excluded.contains(name)) {
            return Err(format!("{both} is both asked for and excluded"));
        }
        let mut allowed = Vec::from_iter((0..self.names.len()).filter(|place| !excluded.contains(&self.names[*place])));
        let needed = shape.tasks.zip(shape.tasks_per_node).map(|(tasks, each)| tasks.div_ceil(each.max(1)));
        let asked = shape.nodes.or((!named.is_empty()).then_some(named.len() as u32)).or(needed);
        let nodes = asked.unwrap_or(allowed.len() as u32).min(shape.tasks.unwrap_or(u32::MAX)).max(1);
        if nodes as usize > allowed.len() {
            return Err(format!("the step needs {}, and the job has {} for it", count(nodes, "node"), allowed.len()));
        }
        if named.len() > nodes as usize {
            allowed = std::mem::take(&mut named).into_iter().collect();
        }
        let tasks = shape.tasks.unwrap_or(nodes.saturating_mul(shape.tasks_per_node.unwrap_or(1))).max(nodes);
        let most = shape.tasks_per_node.unwrap_or(TASKS_PER_NODE).min(TASKS_PER_NODE);
        if tasks.div_ceil(nodes) > most {
            return Err(format!("{tasks} tasks do not fit on {} with at most {most} on each", count(nodes, "node")));
        }
        Ok((allowed, named, nodes, tasks))
    }

    /// `None` while other steps are in the way.
    fn lay_out(&self, shape: &StepShape, ask: &Allot) -> Result<Option<Seats>, String> {
        let (allowed, required, nodes, tasks) = self.measure(shape, ask)?;
        let gpus = |tasks: u32| {
            shape.gpus_per_task.map(|each| each.saturating_mul(tasks)).or(shape.gpus_per_node).unwrap_or(0)
        };
        // What so many tasks would take there, beside what is taken already.
        let take = |place: usize, tasks: u32, beside: Taken| {
            let room = self.rooms[place];
            let cpus = shape.cpus_per_task.map_or(room.cpus, |each| each.saturating_mul(tasks).min(room.cpus));
            let free = (0..room.gpus.min(64)).filter(|gpu| beside.gpus >> gpu & 1 == 0);
            let part = Taken { cpus, gpus: free.take(gpus(tasks) as usize).fold(0, |set, gpu| set | 1 << gpu) };
            (beside.cpus + cpus <= room.cpus && part.gpus.count_ones() == gpus(tasks)).then_some(part)
        };
        let choose = |taken: &dyn Fn(usize) -> Taken| {
            let mut fitting = allowed.clone();
            fitting.retain(|place| take(*place, tasks.div_ceil(nodes), taken(*place)).is_some());
            // The least busy first, so that small steps spread.
            fitting.sort_by_key(|place| (!required.contains(place), taken(*place).cpus));
            let chosen = BTreeSet::from_iter(fitting.into_iter().take(nodes as usize));
            (chosen.len() == nodes as usize && chosen.is_superset(&required)).then_some(chosen)
        };
        if choose(&|_| Taken::default()).is_none() {
            let needed = count(gpus(tasks.div_ceil(nodes)), "GPU");
            return Err(format!("the step needs {needed} on a node, which is more than the job has there"));
        }
        let beside = |place: usize| if shape.overlap { Taken::default() } else { self.taken[place] };
        let Some(chosen) = choose(&beside) else { return Ok(None) };

        let (each, extra) = (tasks / nodes, tasks % nodes);
        let seats = (0..).zip(chosen).map(|(i, place): (u32, usize)| {
            let (first, count) = (i * each + i.min(extra), each + u32::from(i < extra));
            let ranks = (0..count).map(|k| if shape.cyclic { i + k * nodes } else { first + k }).collect();
            let part = take(place, count, beside(place)).unwrap_or_default();
            let gpus = (0..64).filter(|gpu| part.gpus >> gpu & 1 == 1).collect();
            (StepNode { name: self.names[place].clone(), node_rank: place as u32, ranks, gpus }, part)
        });
        let (nodes, taken) = seats.unzip();
        Ok(Some((nodes, if shape.overlap { Vec::new() } else { taken })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ledger() -> Ledger {
        Ledger::new(["c", "a", "b"].map(Into::into).into(), vec![Room { cpus: 8, gpus: 4 }; 3])
    }

    /// Takes options such as `N=2 w=a,b`, and gives `node:ranks/gpus` for each node.
    fn ask(ledger: &mut Ledger, key: &str, options: &str) -> String {
        let text = |name: &str| options.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let number = |name| text(name).map(|digits| digits.parse().unwrap());
        let names = |name| text(name).into_iter().flat_map(|list| list.split(',')).map(Into::into).collect();
        let shape = StepShape {
            nodes: number("N"),
            tasks: number("n"),
            tasks_per_node: number("each"),
            cpus_per_task: number("c"),
            gpus_per_task: number("g"),
            gpus_per_node: number("G"),
            cyclic: options.contains("cyclic"),
            overlap: options.contains("overlap"),
            ..StepShape::default()
        };
        let digits = |numbers: &[u32]| String::from_iter(numbers.iter().map(u32::to_string));
        match ledger.allot(&Allot {
            key: key.into(),
            shape: Some(shape),
            nodelist: names("w"),
            exclude: names("x"),
            ..Allot::default()
        }) {
            Answer::Layout(layout) => {
                let seats = layout
                    .nodes
                    .iter()
                    .map(|node| format!("{}:{}/{}", node.name, digits(&node.ranks), digits(&node.gpus)));
                seats.collect::<Vec<_>>().join(" ")
            }
            Answer::Wait(cause) | Answer::Refused(cause) => cause,
        }
    }

    #[test]
    fn tasks_are_spread_over_the_nodes_in_the_jobs_order() {
        for (options, expected) in [
            ("", "c:0/ a:1/ b:2/"),
            ("each=2", "c:01/ a:23/ b:45/"),
            ("n=2", "c:0/ a:1/"),
            ("N=2 n=5", "c:012/ a:34/"),
            ("N=2 n=5 cyclic", "c:024/ a:13/"),
            ("n=4 each=2", "c:01/ a:23/"),
            ("w=b,c", "c:0/ b:1/"),
            ("w=b N=2", "c:0/ b:1/"),
            ("w=b,a N=1", "a:0/"),
            ("x=c,z", "a:0/ b:1/"),
            ("N=1 n=2 g=2", "c:01/0123"),
            ("N=4", "the step needs 4 nodes, and the job has 3 for it"),
            ("x=a,b,c", "the step needs 1 node, and the job has 0 for it"),
            ("w=z", "z is not one of the job's nodes"),
            ("w=a x=a", "a is both asked for and excluded"),
            ("N=1 n=3 each=2", "3 tasks do not fit on 1 node with at most 2 on each"),
            ("each=4000000000", "4294967295 tasks do not fit on 3 nodes with at most 256 on each"),
            ("N=1 n=5 g=1", "the step needs 5 GPUs on a node, which is more than the job has there"),
        ] {
            assert_eq!(ask(&mut ledger(), "k", options), expected, "{options}");
        }
    }

    #[test]
    fn a_step_waits_for_what_others_have_taken_unless_it_overlaps() {
        let mut ledger = ledger();
        assert_eq!(ask(&mut ledger, "1", "N=2"), "c:0/ a:1/");
        assert_eq!(ask(&mut ledger, "2", "n=1 c=1 G=3"), "b:0/012");
        assert_eq!(ask(&mut ledger, "3", "n=1 c=1 g=1"), "b:0/3");
        assert_eq!(
            ask(&mut ledger, "4", "n=1 c=1 g=1"),
            "the CPUs or GPUs that it needs are taken (steps 0, 1, 2); one that overlaps does not wait"
        );
        assert_eq!(ask(&mut ledger, "5", "overlap G=1"), "c:0/0 a:1/0 b:2/0");
        assert_eq!(ledger.vacate("2".into()).unwrap().0.step, 1);
        assert_eq!(ask(&mut ledger, "4", "n=1 c=1 g=1"), "b:0/0");
        assert!(ask(&mut ledger, "6", "w=b").contains("are taken (steps 0, 2, 4)"));
    }

    #[test]
    fn looking_for_a_step_begins_none() {
        let (mut ledger, find) = (ledger(), Allot { key: "k".into(), only_find: true, ..Allot::default() });
        assert!(matches!(ledger.allot(&find), Answer::Refused(_)) && ledger.keys().count() == 0);
        ask(&mut ledger, "k", "N=1");
        assert!(matches!(ledger.allot(&find), Answer::Layout(layout) if layout.nodes.len() == 1));
    }

    #[test]
    fn a_key_has_one_step() {
        let mut ledger = ledger();
        assert_eq!([ask(&mut ledger, "k", "N=1"), ask(&mut ledger, "k", "N=1")], ["c:0/", "c:0/"]);
        assert!(ledger.vacate("k".into()).is_some() && ledger.vacate("k".into()).is_none());
        assert!(ask(&mut ledger, "k", "N=1").contains("stayed away"));
    }
}
