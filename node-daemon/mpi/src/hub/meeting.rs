//! One world at the hub: its nodes, and their exchanges.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use rackem_proto::MAX_MESSAGE_BYTES;
use rackem_proto::node::mpi_message::Message;
use rackem_proto::node::{MpiFetch, MpiGather, MpiMessage};
use tokio::sync::mpsc::UnboundedSender;

/// Leaves room in a message for its tag.
const EXCHANGE_BYTES: usize = MAX_MESSAGE_BYTES - (1 << 20);

pub type Seat = UnboundedSender<Rc<MpiMessage>>;

pub struct Meeting {
    nodes: u32,
    seats: BTreeMap<u32, Seat>,
    /// Their ranks have all ended.
    left: BTreeSet<u32>,
    /// By tag, the oldest first.
    exchanges: BTreeMap<Vec<u8>, VecDeque<Exchange>>,
    /// Unanswered, by the asked place, the asking place and the id.
    asks: BTreeMap<(u32, u32, u64), u32>,
}

struct Exchange {
    /// Empty is all.
    places: BTreeSet<u32>,
    entered: BTreeSet<u32>,
    data: Vec<u8>,
}

impl Exchange {
    /// `None` while it waits.
    fn outcome(&self, nodes: u32, left: &BTreeSet<u32>) -> Option<Result<(), String>> {
        let is_missed =
            |place: &&u32| !self.entered.contains(place) && (self.places.is_empty() || self.places.contains(place));
        if self.data.len() > EXCHANGE_BYTES {
            return Some(Err(format!("MPI's ranks can exchange at most {} MiB at once", EXCHANGE_BYTES >> 20)));
        }
        if let Some(place) = left.iter().find(is_missed) {
            return Some(Err(format!("MPI waits for the ranks on the step's node {place}, which have ended")));
        }
        let expected = if self.places.is_empty() { nodes as usize } else { self.places.len() };
        (self.entered.len() >= expected).then_some(Ok(()))
    }
}

impl Meeting {
    pub fn new(nodes: u32) -> Meeting {
        Meeting {
            nodes,
            seats: BTreeMap::new(),
            left: BTreeSet::new(),
            exchanges: BTreeMap::new(),
            asks: BTreeMap::new(),
        }
    }

    fn send(&self, place: u32, message: Message) {
        let _ = self.seats.get(&place).map(|seat| seat.send(Rc::new(MpiMessage { message: Some(message) })));
    }

    /// Those that have been put to this place: who asks, and what.
    fn asks_of(&self, place: u32) -> Vec<MpiFetch> {
        let asks = self.asks.range((place, 0, 0)..=(place, u32::MAX, u64::MAX));
        asks.map(|(&(_, place, id), &rank)| MpiFetch { place, id, rank, data: None }).collect()
    }

    pub fn join(&mut self, place: u32, seat: Seat) {
        self.seats.insert(place, seat);
        self.asks_of(place).into_iter().for_each(|ask| self.send(place, Message::Ask(ask)));
    }

    pub fn leave(&mut self, place: u32) {
        self.seats.remove(&place);
        self.left.insert(place);
        self.asks_of(place).into_iter().for_each(|ask| self.take(place, Message::Answer(ask)));
        Vec::from_iter(self.exchanges.keys().cloned()).into_iter().for_each(|tag| self.settle(tag));
    }

    pub fn is_over(&self) -> bool {
        self.seats.is_empty()
    }

    pub fn take(&mut self, from: u32, message: Message) {
        match message {
            Message::Gather(MpiGather { tag, places, data, .. }) => {
                let queue = self.exchanges.entry(tag.clone()).or_default();
                let next = queue.iter().position(|one| !one.entered.contains(&from)).unwrap_or(queue.len());
                if next == queue.len() {
                    queue.push_back(Exchange {
                        places: places.into_iter().collect(),
                        entered: BTreeSet::new(),
                        data: Vec::new(),
                    });
                }
                queue[next].entered.insert(from);
                queue[next].data.extend(data);
                self.settle(tag);
            }
            Message::Ask(ask) if self.left.contains(&ask.place) => self.send(from, Message::Answer(ask)),
            Message::Ask(ask) => {
                self.asks.insert((ask.place, from, ask.id), ask.rank);
                self.send(ask.place, Message::Ask(MpiFetch { place: from, ..ask }));
            }
            Message::Answer(answer) => {
                self.asks.remove(&(from, answer.place, answer.id));
                self.send(answer.place, Message::Answer(MpiFetch { place: from, ..answer }));
            }
            Message::Join(_) => {}
        }
    }

    /// Answers the exchanges with this tag that have completed or never can.
    fn settle(&mut self, tag: Vec<u8>) {
        let Some(queue) = self.exchanges.get_mut(&tag) else { return };
        while let Some(outcome) = queue.front().and_then(|first| first.outcome(self.nodes, &self.left))
            && let Some(Exchange { entered, data, .. }) = queue.pop_front()
        {
            let data = if outcome.is_ok() { data } else { Vec::new() };
            let whole = MpiGather { tag: tag.clone(), places: Vec::new(), data, failure: outcome.err() };
            let whole = Rc::new(MpiMessage { message: Some(Message::Gather(whole)) });
            entered.iter().filter_map(|place| self.seats.get(place)).for_each(|seat| _ = seat.send(whole.clone()));
        }
        if queue.is_empty() {
            self.exchanges.remove(&tag);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;

    struct Node(UnboundedReceiver<Rc<MpiMessage>>);

    impl Node {
        fn join(meeting: &mut Meeting, place: u32) -> Node {
            let (seat, inbox) = unbounded_channel();
            meeting.join(place, seat);
            Node(inbox)
        }

        fn heard(&mut self) -> Vec<String> {
            let word = |message: Rc<MpiMessage>| match message.message.clone().unwrap() {
                Message::Gather(whole) => whole.failure.unwrap_or(String::from_utf8(whole.data).unwrap()),
                Message::Ask(ask) => format!("{} asks for {}", ask.place, ask.rank),
                Message::Answer(answer) => format!("{:?}", answer.data),
                Message::Join(_) => panic!("only nodes join"),
            };
            std::iter::from_fn(|| self.0.try_recv().ok()).map(word).collect()
        }
    }

    fn part(places: &[u32], data: &str) -> Message {
        Message::Gather(MpiGather {
            tag: format!("{places:?}").into(),
            places: places.into(),
            data: data.into(),
            failure: None,
        })
    }

    #[test]
    fn exchanges_complete_in_order_among_those_who_take_part() {
        let mut meeting = Meeting::new(3);
        let [mut a, mut b, mut c] = [0, 1, 2].map(|place| Node::join(&mut meeting, place));
        for (from, places, data) in
            [(0, &[][..], "a"), (0, &[], "A"), (1, &[], "b"), (1, &[1, 2], "x"), (2, &[1, 2], "y"), (2, &[], "c")]
        {
            meeting.take(from, part(places, data));
        }
        assert_eq!([a.heard().join(" "), b.heard().join(" "), c.heard().join(" ")], ["abc", "xy abc", "xy abc"]);
        meeting.leave(2);
        assert_eq!(a.heard(), ["MPI waits for the ranks on the step's node 2, which have ended"]);
    }

    #[test]
    fn a_fetch_waits_for_its_node_to_join_and_not_for_one_that_has_left() {
        let (mut meeting, ask) = (Meeting::new(2), |id| Message::Ask(MpiFetch { place: 1, id, rank: 7, data: None }));
        let mut a = Node::join(&mut meeting, 0);
        [1, 2].into_iter().for_each(|id| meeting.take(0, ask(id)));
        assert_eq!(Node::join(&mut meeting, 1).heard(), ["0 asks for 7", "0 asks for 7"]);
        meeting.take(1, Message::Answer(MpiFetch { place: 0, id: 1, rank: 7, data: Some(vec![5]) }));
        meeting.leave(1);
        meeting.take(0, ask(3));
        assert_eq!(a.heard(), ["Some([5])", "None", "None"]);
    }
}
