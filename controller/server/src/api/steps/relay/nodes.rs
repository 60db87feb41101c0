//! Follows a step on each of its nodes, and passes things both ways.

use std::collections::BTreeMap;

use rackem_proto::api::run_step_response::Item;
use rackem_proto::api::{self as pb, StepEnd, StepInput, StepLayout};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{self, StepProgress};
use rackem_slurm_variables as slurm;
use rackem_state::NodeName;
use rackem_topology::hostlist;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::{RETRY_INTERVAL, Relay, failed};
use crate::api::steps::gang::Gang;
use crate::api::steps::levels;
use crate::link::Tunnel;
use crate::views;

const JOB_ENDED: &str = "the job has ended there";
const NODE_LOST: &str = "the job has lost this node";

fn rank_map(layout: &StepLayout) -> node::RankMap {
    let mut ranks = Vec::from_iter(
        (0..).zip(&layout.nodes).flat_map(|(place, node)| node.ranks.iter().map(move |rank| (*rank, place))),
    );
    ranks.sort_unstable();
    let places = Vec::from_iter(ranks.into_iter().map(|(_, place)| place));
    node::RankMap::new(hostlist::fold(layout.nodes.iter().map(|node| node.name.as_str())), &places)
}

impl Relay {
    pub(super) async fn follow_all(&self, layout: &StepLayout, wants_output: bool) -> StepEnd {
        let ((reports, inbox), open) = (mpsc::channel(16), self.common_part(layout));
        let followers = (0..layout.nodes.len()).map(|place| self.follow(layout, place, &open, wants_output, &reports));
        tokio::join!(self.judge(layout, inbox), futures_util::future::join_all(followers)).0
    }

    /// What all of the step's nodes are told alike.
    fn common_part(&self, layout: &StepLayout) -> node::Open {
        let (state, names) = (self.supervisors.controller.state(), layout.nodes.iter().map(|node| &node.name));
        let job = state.live_job(self.supervisors.id);
        let first = names.clone().next().and_then(|name| state.node(&name.parse().ok()?));
        let of_job = job.map(|job| {
            let shown = views::job(job, None, views::Reader::Stranger);
            let roles = match job.spec.has_worlds() {
                true => [self.supervisors.role.index()].into(),
                false => slurm::components_of(&shown, layout),
            };
            slurm::job_variables_in(&shown, &roles)
        });
        let mut slurm_variables = of_job.unwrap_or_default();
        slurm_variables.extend(slurm::step_variables(layout, hostlist::compress(names)));
        node::Open {
            step: layout.step,
            key: self.allot.key.clone(),
            nodes: layout.nodes.len() as u32,
            tasks: layout.nodes.iter().map(|node| node.ranks.len() as u32).sum(),
            master_address: first.map(|node| node.inventory.address.clone()).unwrap_or_default(),
            master_port: job.and_then(|job| job.attempt()).map_or(0, |attempt| {
                let own = attempt.members_of(self.supervisors.role).first().map_or(0, |first| first.ports.master);
                if own == 0 { attempt.master_port } else { own }
            }),
            slurm_variables,
            ranks: state.at_level(3).then(|| rank_map(layout)),
            ..Default::default()
        }
    }

    /// What a node of this component runs.
    fn spec_of(&self, component: u32) -> pb::StepSpec {
        let later = component.checked_sub(1).and_then(|index| self.spec.later_components.get(index as usize));
        pb::StepSpec { later_components: Vec::new(), ..later.unwrap_or(&self.spec).clone() }
    }

    /// Rank 0 is on the first node.
    fn takes_input(&self, place: usize) -> bool {
        match self.spec.input() {
            _ if self.spec.terminal => place == 0,
            StepInput::All => true,
            StepInput::First => place == 0,
            StepInput::Unspecified => false,
        }
    }

    async fn judge(&self, layout: &StepLayout, mut inbox: mpsc::Receiver<(usize, StepProgress)>) -> StepEnd {
        let (mut gang, mut wishes) = (Gang::new(layout, |place| self.takes_input(place)), self.wishes.subscribe());
        let mut usage = BTreeMap::new();
        let mut is_to_warn =
            levels::may_miss_level_3(&self.spec, layout.nodes.iter().map(|node| node.ranks.len()).sum());
        loop {
            let exits = tokio::select! {
                Some((place, mut progress)) = inbox.recv() => {
                    if progress.prepared && !progress.began_at_level_3 {
                        if self.spec.level_3_feature().is_some() {
                            let failure = Some(levels::REFUSAL.into());
                            progress.failure = Some(StepEnd { status: 1, failure, out_of_memory: false });
                        } else if std::mem::take(&mut is_to_warn) {
                            self.send(Item::Gap(levels::WARNING.into())).await;
                        }
                    }
                    let is_cut_short = progress.failure.is_some() || progress.exits.iter().any(|exit| exit.stopped);
                    if is_cut_short && self.supervisors.has_lost(&layout.nodes[place]) {
                        progress.failure = Some(failed(NODE_LOST));
                        if self.spec.no_kill && gang.go_on_without(place) {
                            let name = &layout.nodes[place].name;
                            self.send(Item::Gap(format!("{name}: {NODE_LOST}; the step's other tasks go on"))).await;
                        }
                    }
                    usage.extend(progress.usage.map(|own| (place, own)));
                    gang.hear(place, progress)
                }
                // The nodes may have taken this input from an earlier call.
                _ = wishes.changed() => Vec::new(),
            };
            let (orders, mut taken) = ((gang.may_go(), gang.must_halt(self.spec.kill_on_bad_exit)), None);
            self.wishes.send_if_modified(|wishes| {
                taken = wishes.forget_input(gang.input_taken());
                let before = (wishes.go, wishes.halt);
                (wishes.go, wishes.halt) = orders;
                before != orders
            });
            for item in exits.into_iter().map(Item::Exit).chain(taken.map(Item::InputTaken)) {
                self.send(item).await;
            }
            if let Some(end) = gang.end() {
                if !usage.is_empty() {
                    self.usage.get_or_init(|| usage.into_values().sum());
                }
                return end;
            }
        }
    }

    /// Until the node's part has ended, or the node is lost.
    async fn follow(
        &self,
        layout: &StepLayout,
        place: usize,
        common: &node::Open,
        wants_output: bool,
        reports: &mpsc::Sender<(usize, StepProgress)>,
    ) {
        let own = &layout.nodes[place];
        let streams = own.ranks.iter().flat_map(|rank| [(*rank, false), (*rank, true)]);
        let resume = |stream| if wants_output { self.resume.get(&stream).copied() } else { Some(u64::MAX) };
        let mut offsets = BTreeMap::from_iter(streams.filter_map(|stream| Some((stream, resume(stream)?))));
        while let Ok(name) = own.name.parse::<NodeName>() {
            // A node that has come back does not know the step, and would start its tasks again.
            if self.supervisors.has_lost(own) {
                break;
            }
            let resume = offsets.iter().map(|(&(rank, stderr), &offset)| pb::OutputPosition {
                rank,
                stderr,
                offset,
                launch: Default::default(),
                role: Default::default(),
            });
            let open = node::Open {
                spec: Some(self.spec_of(own.component)),
                own: Some(own.clone()),
                place: place as u32,
                resume: resume.collect(),
                ..common.clone()
            };
            let called = self.supervisors.call(&name, &Message::Open(open)).await;
            let Some((Tunnel { down, mut up }, first)) = called else { break };
            let hear = async {
                let mut next = Some(first);
                while let Some(answer) = next {
                    match answer {
                        Answer::Chunk(chunk) => {
                            let at = chunk.position.unwrap_or_default();
                            offsets.insert((at.rank, at.stderr), at.offset.saturating_add(chunk.data.len() as u64));
                            self.send(Item::Chunk(chunk)).await;
                        }
                        Answer::Gap(gap) => self.send(Item::Gap(format!("{name}: {gap}"))).await,
                        Answer::Progress(progress) => {
                            let has_ended = progress.ended;
                            let _ = reports.send((place, progress)).await;
                            if has_ended {
                                return true;
                            }
                        }
                        _ => {}
                    }
                    next = up.next().await;
                }
                false
            };
            let tell = async {
                let (mut wishes, mut told) = (self.wishes.subscribe(), None);
                let mut offset = self.takes_input(place).then_some(0);
                loop {
                    let (steer, input) = {
                        let now = wishes.borrow_and_update();
                        (now.steer(), offset.and_then(|offset| now.input_after(offset)))
                    };
                    if told.replace(steer.clone()).as_ref() != Some(&steer) {
                        down.send(Message::Steer(steer)).await;
                    }
                    if let Some(chunk) = input {
                        offset = (!chunk.end).then(|| chunk.offset + chunk.data.len() as u64);
                        down.send(Message::Input(chunk)).await;
                    }
                    let _ = wishes.changed().await;
                }
            };
            tokio::select! {
                has_ended = hear => if has_ended { return },
                () = tell => {}
                () = self.supervisors.until_down(&name) => break,
            }
            sleep(RETRY_INTERVAL).await;
        }
        let lost = StepProgress { failure: Some(failed(JOB_ENDED)), ended: true, ..Default::default() };
        let _ = reports.send((place, lost)).await;
    }
}
