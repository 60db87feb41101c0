//! A store with some of everything in it, and what must be found there again.

use super::*;

pub fn fresh() -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    Store::create(folder.path(), &Identity { cluster_id: "test".into(), ..Identity::default() }).unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

pub fn arrive(bytes: &[u8]) -> anyhow::Result<crate::raft::Snapshot> {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    SnapshotData::received(file)
}

pub fn log_id(index: u64) -> LogId {
    LogId::new(LeaderId { term: 1, node_id: 1 }, index)
}

pub fn call(action: Action) -> Command {
    Command::Call(Call { caller: caller("owner", Role::Operator), request: None, action })
}

pub fn cancel(job: u64) -> Command {
    call(Action::ControlJob(ControlJob { job: JobId(job), action: JobAction::Cancel }))
}

fn batch() -> JobSpec {
    let plain = spec(shape(1, None));
    let first_step = Step {
        kind: Some(Kind::Batch),
        error: Some("%A_%a.err".into()),
        open_mode: Some(OpenMode::Truncate),
        container: Some(Arc::new(Container { image: "/a.sqsh".into(), read_only: true, ..Container::default() })),
        ..plain.first_step
    };
    let warning = Some(Warning { signal: 10, lead: Span::secs(5), script: true });
    JobSpec { first_step, warning, comment: "a sweep".into(), begin: Some(Time(5_000)), ..plain }
}

fn choosy() -> Shape {
    Shape { constraint: "ib|roce".parse().ok().map(Arc::new), gpu_type: Some("gb200".into()), ..shape(2, Some(2)) }
}

fn rules() -> RestartRules {
    RestartRules { refund: Span::minutes(5), crash_loop: 2, ..RestartRules::default() }
}

impl Store {
    pub(super) fn state(&self) -> Arc<State> {
        self.machine.subscribe().borrow().clone()
    }

    fn next_index(&self) -> u64 {
        self.machine.applied_index().map_or(0, |index| index + 1)
    }

    /// Appends one entry, waits until it is durable, and applies it.
    pub(super) async fn commit(&mut self, at: u64, commands: &[Command]) {
        let payload = EntryPayload::Normal(Proposal(encode_batch(Time(at), commands)));
        let entry = Entry { log_id: log_id(self.next_index()), payload };
        let (flushed, durable) = <Types as openraft::type_config::TypeConfigExt>::oneshot();
        self.log.append([entry], IOFlushed::signal(flushed)).await.unwrap();
        durable.await.unwrap().unwrap();
        self.replay().await;
    }

    async fn replay(&mut self) {
        let entries = self.log.reader().try_get_log_entries(self.next_index()..).await.unwrap();
        self.machine
            .apply(futures_util::stream::iter(entries.into_iter().map(|entry| Ok((entry, None)))))
            .await
            .unwrap();
    }

    pub(super) async fn compact(&mut self) {
        let snapshot = self.machine.get_snapshot_builder().await.build_snapshot().await.unwrap();
        self.log.purge(snapshot.meta.last_log_id.unwrap()).await.unwrap();
    }

    /// Its snapshot, as it is sent to a peer with this state.
    pub(super) async fn snapshot_for(&mut self, peer: &State) -> Vec<u8> {
        let (current, mut bytes) = (self.machine.get_current_snapshot().await.unwrap().unwrap(), Vec::new());
        current.snapshot.send(baseline(peer), |chunk| {
            bytes.extend(chunk);
            true
        });
        bytes
    }

    pub(super) async fn install(&mut self, bytes: &[u8]) {
        let snapshot = arrive(bytes).unwrap();
        self.machine.install_snapshot(&snapshot.meta, snapshot.snapshot).await.unwrap();
    }

    /// Lets the planner act until it has nothing to do, with nodes that do at once what they are asked.
    async fn settle(&mut self, at: u64, succeeded: bool) {
        loop {
            let (state, mut planner) = (self.state(), Planner::new(Time(at)));
            for node in state.nodes() {
                let done =
                    Progress { prepared: true, master_port: 20_000, started: true, succeeded, ..Progress::default() };
                let held = node
                    .holds
                    .iter()
                    .map(|hold| (hold.id(), Progress { gone: hold.stopped_at.is_some(), ..done.clone() }));
                let (boot_id, inventory) = (node.boot_id.clone(), node.inventory.clone());
                let report = Report {
                    drain: None,
                    failing_checks: Vec::new(),
                    rechecked: 0,
                    witness: Default::default(),
                    boot_id,
                    acted_on: state.index(),
                    inventory,
                    fault: None,
                    troubles: Vec::new(),
                    repaired: None,
                    held: held.map(|(id, progress)| (id, progress.into())).collect(),
                };
                planner.heard(&node.name, Time(at), Some(report));
            }
            match planner.plan(&state, Time(at)) {
                commands if commands.is_empty() => return,
                commands => self.commit(at, &commands).await,
            }
        }
    }

    /// Leaves a snapshot and a log after it, with job 1 completed, 2 running, 3 preempted and cancelled,
    /// 4 pending with a claim on its place, and others behind gates.
    pub(super) async fn fill(&mut self) {
        let of = |team: &str, shape| JobSpec { account: Some(team.into()), ..spec(shape) };
        let nodes = |node, action| {
            call(Action::ControlNodes(ControlNodes { nodes: vec![name(node)], action, reason: "a fan".into() }))
        };
        self.log.save_vote(&Vote::new_committed(1, 1)).await.unwrap();
        let trays =
            ["r1t01", "r1t02", "r1t03"].map(|node| Command::Register(tray_with(node, "r1", &["ib"], "nvidia_gb200")));
        let budgets =
            b"[policy]\nwindow = '168s'\n[budgets.a]\nshare = 2.5\nmanagers = ['m']\n[budgets.b]\nmembers = 'owner'";
        let found = Command::Found(Found { config: Config::parse(budgets).unwrap(), ..found() });
        self.commit(1_000, &[&[found], &trays[..], &[nodes("r1t01", NodeAction::Drain)]].concat()).await;
        let request = Some(RequestKey::new("owner", "key", b"body"));
        let first = Call { caller: caller("owner", Role::User), request, action: submit(of("a", choosy())) };
        self.commit(2_000, &[Command::Call(first), nodes("r1t01", NodeAction::Resume)]).await;
        self.settle(3_000, true).await;
        let block =
            rackem_topology::files::parse("t", b"BlockName=r1 Nodes=r1t01\nBlockSizes=4", &mut |_| Err(String::new()));
        let put = vec![rackem_state::Record { key: "key".into(), bytes: b"bytes"[..].into() }];
        let redraw = Command::Redraw(Redraw { discovered: block.unwrap().topologies });
        self.commit(
            3_000,
            &[Command::Archive(Archive { put, remove: Vec::new() }), redraw, Command::SetRestartRules(rules())],
        )
        .await;
        self.compact().await;

        let warning = Some(Warning { signal: 10, lead: Span::secs(5), script: false });
        let filler = JobSpec { min_runtime: Some(Span::ZERO), warning, ..of("a", shape(1, None)) };
        self.commit(4_000, &[of("a", shape(2, None)), filler].map(|spec| call(submit(spec)))).await;
        self.settle(5_000, false).await;
        let [victim, claimant] = [3, 4].map(|job| AttemptId { job: JobId(job), number: 1 });
        let node = self.state().job(victim.job).unwrap().attempt().unwrap().members[0].node.clone();
        let (place, by) = (Arc::new(vec![node.clone()]), "job 4".into());
        let freed = vec![Freed { node, acted_on: u64::MAX, succeeded: false, launch: Default::default() }];
        let commands = [
            call(submit(of("b", shape(1, None)))),
            Command::Reserve(Reserve { attempt: claimant, claim: None, promised: Some(Time(9_000)) }),
            Command::Preempt(Preempt { claimant: Some(claimant), nodes: place, victims: vec![victim], by }),
            Command::Release(Release { attempt: victim, nodes: freed, failure: None, exit_code: None, steps: None }),
            cancel(3),
            nodes("r1t03", NodeAction::Drain),
        ];
        self.commit(6_000, &commands).await;

        let after = |after, job, whole_array| {
            let target = Target { job: JobId(job), whole_array };
            let open = vec![Prerequisite { after, target, array: None, index: None }];
            let dependency = NewDependency { dependency: Some(Dependency { open, ..Dependency::default() }), as_of: 0 };
            call(Action::Submit(Submit { dependency, ..submission(spec(shape(1, None))) }))
        };
        let throttle = Update { job: JobId(5), whole_array: true, throttle: Some(1), ..Update::default() };
        let commands = [
            call(Action::Submit(Submit { array: "3,7".parse().ok(), ..submission(batch()) })),
            call(Action::Update(throttle)),
            after(After::NotOk, 5, true),
            after(After::Ok, 3, false),
        ];
        self.commit(6_000, &commands).await;
    }

    pub(super) async fn assert_filled(&mut self) {
        self.replay().await;
        let state = self.state();
        let states: Vec<_> = state.jobs().take(4).map(|job| job.state).collect();
        assert_eq!(states, [JobState::Completed, JobState::Running, JobState::Cancelled, JobState::Pending]);
        assert_eq!(self.rows.jobs_after(JobId(0)).map(|job| job.id.0).collect::<Vec<_>>(), [1, 3]);
        assert!(self.rows.blob(&Digest::of(b"")).is_some());
        assert_eq!(
            state.earlier_answer(&RequestKey::new("owner", "key", b"body")).unwrap().unwrap().job,
            Some(JobId(1))
        );
        assert_eq!(self.log.reader().read_vote().await.unwrap(), Some(Vote::new_committed(1, 1)));
        if state.feature_level() > 1 {
            assert_shared(&state);
        }
        if state.at_level(3) {
            assert_eq!((state.restart_rules(), &state.job(JobId(1)).unwrap().spec.shape), (&rules(), &choosy()));
            assert!(state.nodes().all(|node| choosy().accepts(&node.inventory)));
        }
    }
}

/// What `fill` leaves that is newer than feature level 1.
pub fn assert_shared(state: &State) {
    let (job, total) = (|id| state.job(JobId(id)).unwrap(), state.ledger(state.now()).total("a"));
    assert_eq!((state.config().budgets[0].share, total.used, total.free), (Share(Some(2_500)), 8_000, 4_000));
    assert_eq!(job(3).attempt().unwrap().stopped.as_ref().unwrap().successor, Some(JobId(4)));
    assert!(job(4).firm_claim().is_some() && job(4).promised == Some(Time(9_000)));
    assert!(state.outages().map(|outage| (outage.from, outage.until)).eq([(Time(1_000), Time(2_000))]));
    assert_eq!(state.node(&name("r1t03")).unwrap().out_since, Some(Time(6_000)));
    assert!(state.records().map(|record| &*record.bytes).eq([b"bytes"]) && state.largest_block(None) == 4);
    assert!(*job(6).spec == batch() && job(6).awaits_turn() && job(6).label().to_string() == "5_7");
    let dependency = |id| job(id).dependency.as_ref().map(|left| (left.to_string(), left.hopeless().is_some()));
    assert_eq!([7, 8].map(dependency), [Some(("afternotok:5".into(), false)), Some(("afterok:3".into(), true))]);
}

pub async fn filled() -> (TempDir, Digest) {
    let (folder, mut store) = fresh();
    store.fill().await;
    store.runs.begin();
    store.runs.meet(2, &[rackem_proto::store::Run { number: 1, nonce: 9 }]);
    let hash = store.state().hash();
    (folder, hash)
}
