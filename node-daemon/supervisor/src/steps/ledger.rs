//! On an attempt's first node: numbers its steps, and knows what each has taken. Pure.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::api::{StepLayout, StepRecord};
use rackem_proto::node::{Allot, Room};
use rackem_topology::hostlist;

use super::layout::{Nodes, Seat, Taken};

pub const STEPS: usize = 100_000;
pub const STEPS_AT_ONCE: usize = 4_096;
/// How many steps a reason names.
const NAMED: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Layout(StepLayout),
    /// Other steps have what it needs.
    Wait(String),
    Refused(String),
}

struct Live {
    layout: StepLayout,
    /// For each node of the layout, unless the step overlaps there.
    taken: Vec<Option<Taken>>,
    /// Absent if it has no tasks.
    record: Option<StepRecord>,
    ends_job: bool,
}

pub struct Ledger {
    names: Vec<String>,
    rooms: Vec<Room>,
    taken: Vec<Taken>,
    taken_cpus: BTreeSet<(u32, u32)>,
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
            taken_cpus: BTreeSet::new(),
            live: BTreeMap::new(),
            over: BTreeSet::new(),
            next: 0,
        }
    }

    /// For a first node that follows so many others, whose steps' numbers the other nodes remember.
    pub fn after(self, others: u32) -> Ledger {
        const ROUNDS: u32 = i32::MAX as u32 / STEPS as u32;
        Ledger { next: others % ROUNDS * STEPS as u32, ..self }
    }

    pub fn find(&self, key: &str) -> Option<StepLayout> {
        self.live.get(key).map(|live| live.layout.clone())
    }

    /// Without its times.
    pub fn record(&self, key: &str) -> Option<&StepRecord> {
        self.live.get(key)?.record.as_ref()
    }

    /// Of the steps that have begun and not been vacated.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.live.keys()
    }

    pub fn allot(&mut self, ask: &Allot) -> Answer {
        if let Some(layout) = self.find(&ask.key) {
            return Answer::Layout(layout);
        }
        self.follow_roster(ask);
        let laid_out = match &ask.shape {
            _ if self.over.contains(&ask.key) => Err("the step was stopped, because its caller stayed away".into()),
            _ if ask.only_find => Err("the job's first node has restarted, so the step is stopped".into()),
            _ if self.over.len() >= STEPS => Err(format!("an attempt can have at most {STEPS} steps")),
            _ if self.live.len() >= STEPS_AT_ONCE => Err(format!("at most {STEPS_AT_ONCE} steps can run at once")),
            Some(_) => {
                let Ledger { names, rooms, taken, taken_cpus, .. } = self;
                Nodes { names, rooms, taken, taken_cpus, roster: &ask.roster }.lay_out(ask)
            }
            None => Ok(Some(Default::default())),
        };
        let seats: Vec<Seat> = match laid_out {
            Ok(Some(found)) => found,
            Ok(None) => return Answer::Wait(self.obstacle(ask)),
            Err(cause) => return Answer::Refused(cause),
        };
        let record = ask.shape.as_ref().map(|_| StepRecord {
            step: self.next,
            name: ask.name.clone(),
            nodes: hostlist::compress(seats.iter().map(|seat| &seat.node.name)),
            tasks: seats.iter().map(|seat| seat.node.ranks.len() as u32).sum(),
            cpus: seats.iter().map(|seat| seat.part.cpus).sum(),
            gpus: seats.iter().map(|seat| seat.gpus_seen).sum(),
            ..StepRecord::default()
        });
        let (nodes, taken): (Vec<_>, Vec<_>) =
            seats.into_iter().map(|seat| (seat.node, (!seat.overlaps).then_some(seat.part))).unzip();
        for (node, part) in nodes.iter().zip(&taken) {
            let Some(part) = part else { continue };
            let all = &mut self.taken[node.node_rank as usize];
            (all.cpus, all.gpus) = (all.cpus + part.cpus, all.gpus | part.gpus);
            self.taken_cpus.extend(node.cpus.iter().map(|cpu| (node.node_rank, *cpu)));
        }
        // One with no tasks only holds a session, and takes no number.
        let layout = StepLayout { step: self.next, nodes };
        self.next += u32::from(ask.shape.is_some());
        self.live.insert(ask.key.clone(), Live { layout: layout.clone(), taken, record, ends_job: ask.ends_job });
        Answer::Layout(layout)
    }

    /// Gives the step's layout and whether it ends the job, if it had begun and not ended. It never begins now.
    pub fn vacate(&mut self, key: String) -> Option<(StepLayout, bool)> {
        let live = self.live.remove(&key);
        if live.is_some() || self.over.len() < STEPS {
            self.over.insert(key);
        }
        let Live { layout, taken, ends_job, .. } = live?;
        for (node, part) in layout.nodes.iter().zip(taken) {
            let Some(part) = part else { continue };
            let all = &mut self.taken[node.node_rank as usize];
            (all.cpus, all.gpus) = (all.cpus - part.cpus, all.gpus & !part.gpus);
            node.cpus.iter().for_each(|cpu| _ = self.taken_cpus.remove(&(node.node_rank, *cpu)));
        }
        Some((layout, ends_job))
    }

    fn follow_roster(&mut self, ask: &Allot) {
        if !ask.roster.is_empty() {
            self.names = ask.roster.iter().map(|node| node.name.clone()).collect();
            self.rooms = ask.roster.iter().map(|node| Room { cpus: node.cpus, gpus: node.gpus }).collect();
            // It never shrinks, since a step on a node that has left has yet to be vacated.
            self.taken.resize(self.taken.len().max(self.names.len()), Taken::default());
        }
    }

    fn obstacle(&self, ask: &Allot) -> String {
        for (is_starting, verb) in [(false, "replace"), (true, "start on")] {
            let awaited = ask.roster.iter().filter(|node| node.absent && !node.has_left);
            let absent =
                hostlist::compress(awaited.filter(|node| node.is_starting == is_starting).map(|node| &node.name));
            if !absent.is_empty() {
                return format!("the job has yet to {verb} {absent}, and has too little free on its other nodes");
            }
        }
        let takers = self.live.values().filter(|live| live.taken.iter().any(Option::is_some));
        let takers = takers.map(|live| live.layout.step);
        let numbers = Vec::from_iter(BTreeSet::from_iter(takers).iter().take(NAMED + 1).map(u32::to_string));
        let (noun, more) =
            (if numbers.len() == 1 { "step" } else { "steps" }, if numbers.len() > NAMED { " and more" } else { "" });
        let named = numbers[..numbers.len().min(NAMED)].join(", ");
        format!("the CPUs or GPUs that it needs are taken ({noun} {named}{more}); one that overlaps does not wait")
    }
}

#[cfg(test)]
mod tests {
    use rackem_proto::api::StepShape;
    use rackem_proto::node::RosterNode;

    use super::*;

    fn ledger() -> Ledger {
        Ledger::new(["c", "a", "b"].map(Into::into).into(), vec![Room { cpus: 8, gpus: 4 }; 3])
    }

    /// Takes options such as `N=2 w=a,b`. In `roster=a,-b,!c`, b is absent and c has left. `+d` is starting.
    fn component(options: &str) -> Allot {
        let text = |name: &str| options.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let number = |name| text(name).map(|digits| digits.parse().unwrap());
        let names =
            |name| text(name).into_iter().flat_map(|list| list.split(',')).map(String::from).collect::<Vec<_>>();
        let shape = StepShape {
            nodes: number("N"),
            tasks: number("n"),
            tasks_per_node: number("each"),
            cpus_per_task: number("c"),
            gpus_per_task: number("g"),
            gpus_per_node: number("G"),
            cyclic: options.contains("cyclic"),
            plane: number("plane"),
            arbitrary: options.contains("arbitrary"),
            overlap: options.contains("overlap"),
            skips_lost: options.contains("skips_lost"),
            ..StepShape::default()
        };
        let node = |name: String| RosterNode {
            absent: name.starts_with(['-', '!', '+']),
            is_starting: name.starts_with('+'),
            has_left: name.starts_with('!'),
            name: name.replace(['-', '!', '+'], ""),
            cpus: 8,
            gpus: 4,
            joined_ms: 0,
        };
        let roster = names("roster").into_iter().map(node).collect();
        Allot { shape: Some(shape), nodelist: names("w"), exclude: names("x"), roster, ..Allot::default() }
    }

    /// Takes components with ` : ` between them, and gives `node:ranks/gpus` for each node.
    fn ask(ledger: &mut Ledger, key: &str, options: &str) -> String {
        let mut components = options.split(" : ").map(component);
        let first = components.next().unwrap();
        let digits = |numbers: &[u32]| String::from_iter(numbers.iter().map(u32::to_string));
        match ledger.allot(&Allot { key: key.into(), later_components: components.collect(), ..first }) {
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
            ("N=2 n=7 cyclic plane=2", "c:0145/ a:236/"),
            ("w=b,c,b arbitrary", "b:02/ c:1/"),
            ("w=b,c,b arbitrary n=2", "b:0/ c:1/"),
            ("w=b,c,b arbitrary g=2", "b:02/0123 c:1/01"),
            (
                "w=b,c arbitrary n=3",
                "an arbitrary distribution needs a node for each of its 3 tasks, and its list has 2",
            ),
            ("n=4 each=2", "c:01/ a:23/"),
            ("w=b,c", "c:0/ b:1/"),
            ("w=b N=2", "c:0/ b:1/"),
            ("w=b,a N=1", "a:0/"),
            ("x=c,z", "a:0/ b:1/"),
            ("N=1 n=2 g=2", "c:01/0123"),
            ("N=1 n=2 : n=4 cyclic", "c:01/ a:24/ b:35/"),
            ("N=1 : w=c G=1", "a:0/ c:1/0"),
            ("N=2 : N=2", "component 1: the step needs 2 nodes, and the job has 1 for it"),
            ("roster=c,d,b", "c:0/ d:1/ b:2/"),
            ("roster=c,-a,b N=2", "c:0/ b:1/"),
            ("roster=c,-a,b overlap", "the job has yet to replace a, and has too little free on its other nodes"),
            ("roster=c,+d,b", "the job has yet to start on d, and has too little free on its other nodes"),
            ("roster=-c,+d,b", "the job has yet to replace c, and has too little free on its other nodes"),
            ("roster=c,-a,b skips_lost", "c:0/ b:1/"),
            ("roster=c,-a,a skips_lost", "c:0/ a:1/"),
            ("roster=c,+d,b skips_lost", "the job has yet to start on d, and has too little free on its other nodes"),
            ("roster=c,!a,b", "c:0/ b:1/"),
            ("roster=c,!a,-b", "the job has yet to replace b, and has too little free on its other nodes"),
            ("roster=c,!a,b N=3", "the step needs 3 nodes, and the job has 2 for it"),
            ("roster=c,!a,b w=a", "a is not one of the job's nodes: b,c"),
            ("roster=c,a,!a w=a", "a:0/"),
            ("roster=c,-a,a,-a w=a", "a:0/"),
            ("N=4", "the step needs 4 nodes, and the job has 3 for it"),
            ("x=a,b,c", "the step needs 1 node, and the job has 0 for it"),
            ("w=z", "z is not one of the job's nodes: a,b,c"),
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
    fn no_component_takes_anything_until_all_can() {
        let mut ledger = ledger();
        assert_eq!(ask(&mut ledger, "1", "w=b"), "b:0/");
        assert!(ask(&mut ledger, "2", "w=c : w=b").contains("are taken (step 0)"));
        assert_eq!(ask(&mut ledger, "3", "w=c : w=b overlap"), "c:0/ b:1/");
        ledger.vacate("1".into());
        assert_eq!(ask(&mut ledger, "4", "N=2"), "a:0/ b:1/");
    }

    #[test]
    fn steps_get_cpus_of_their_own_near_their_gpus() {
        let mut ledger = ledger();
        let cpus = |ledger: &mut Ledger, key: &str, options: &str| {
            ask(ledger, key, &format!("w=c {options}"));
            ledger.find(key).unwrap().nodes.remove(0).cpus
        };
        assert_eq!(cpus(&mut ledger, "1", "n=2 c=1 g=1"), [0, 2]);
        assert_eq!(cpus(&mut ledger, "2", "n=1 c=2 g=1"), [4, 5]);
        assert_eq!(cpus(&mut ledger, "3", "n=1 c=3 g=1"), [6, 7, 3]);
        assert_eq!(cpus(&mut ledger, "4", "n=1 overlap"), [0; 0]);
        ledger.vacate("1".into());
        assert_eq!(cpus(&mut ledger, "5", "n=1 c=3"), [0, 1, 2]);
    }

    #[test]
    fn looking_for_a_step_begins_none() {
        let (mut ledger, find) = (ledger(), Allot { key: "k".into(), only_find: true, ..Allot::default() });
        assert!(matches!(ledger.allot(&find), Answer::Refused(cause) if cause.contains("has restarted")));
        assert_eq!(ledger.keys().count(), 0);
        ask(&mut ledger, "k", "N=1");
        assert!(matches!(ledger.allot(&find), Answer::Layout(layout) if layout.nodes.len() == 1));
        ledger.vacate("k".into());
        assert!(matches!(ledger.allot(&find), Answer::Refused(cause) if cause.contains("stayed away")));
    }

    #[test]
    fn a_key_has_one_step() {
        let mut ledger = ledger();
        assert_eq!([ask(&mut ledger, "k", "N=1"), ask(&mut ledger, "k", "N=1")], ["c:0/", "c:0/"]);
        assert!(ledger.vacate("k".into()).is_some() && ledger.vacate("k".into()).is_none());
        assert!(ask(&mut ledger, "k", "N=1").contains("stayed away"));
    }
}
