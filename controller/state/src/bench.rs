//! Made-up clusters and jobs, for tests and for placing a job with no cluster.

use std::sync::Arc;

use crate::command::{
    Action, Call, ControlJob, ControlNodes, CreateToken, Found, JobAction, NewDependency, NodeAction, Register, Submit,
};
use crate::{
    Caller, Cluster, Command, Config, Dependency, Digest, Effect, FEATURE_LEVEL, Gpu, Inventory, Job, JobId, JobSpec,
    Node, NodeName, Prerequisite, Refusal, Reply, Role, RoleShapes, RoleSpec, Shape, Span, State, Step, Target, Time,
};

/// A state with its own log index and clock.
#[derive(Debug, Clone)]
pub struct Bench {
    pub state: State,
    pub now: Time,
    pub effects: Vec<Effect>,
}

pub fn name(text: &str) -> NodeName {
    text.parse().expect("a valid node name")
}

pub fn caller(user: &str, role: Role) -> Caller {
    Caller { user: user.to_owned(), role }
}

pub fn shape(nodes: u32, segment: Option<u32>) -> Shape {
    Shape { nodes, segment, ..Shape::default() }
}

pub fn spec(shape: Shape) -> JobSpec {
    let first_step = Step {
        command: vec!["train".into()],
        working_dir: "/".into(),
        environment: Digest::of(b""),
        output: None,
        separate_stderr: false,
        tasks_per_node: 1,
        kind: None,
        error: None,
        open_mode: None,
        container: None,
    };
    JobSpec {
        name: "train".into(),
        account: None,
        shape,
        first_step,
        time_limit: None,
        grace: None,
        priority: 0,
        requeue: true,
        fence_after: None,
        min_runtime: None,
        warning: None,
        retry: Default::default(),
        start_timeout: None,
        stall_timeout: None,
        begin: None,
        comment: String::new(),
        notify: Default::default(),
        reservation: None,
        kill_on_invalid_dep: false,
        check_first: false,
        burn_in: false,
        roles: Vec::new(),
        recovery: Default::default(),
        resize: None,
    }
}

/// A job with these roles, each by its name.
pub fn spec_of_roles(roles: &[(&str, Shape)]) -> JobSpec {
    let (names, shapes) = roles.iter().map(|(name, shape)| (name.to_string(), shape.clone())).unzip();
    let job = spec(Shape::default().with_roles(RoleShapes { names, shapes, same_block: Vec::new() }));
    let role = RoleSpec { step: Some(job.first_step.clone()), sidecar: false, recovery: Default::default() };
    JobSpec { roles: vec![role; roles.len()], ..job }
}

/// A tray of 4 GPUs in `block`.
pub fn tray(node: &str, block: &str) -> Register {
    let inventory = Inventory {
        address: node.to_owned(),
        block: block.parse().ok(),
        gpus: (0..4).map(|minor| Gpu { uuid: format!("GPU-{node}-{minor}"), minor }).collect(),
        cpus: 144,
        memory: 960 << 30,
        bandwidth: 1_600_000,
        fabric: None,
        imex_channels: 2048,
        isolated: true,
        instance: None,
        region: None,
        features: Vec::new(),
        gpu_type: None,
        cut_off: None,
        imex: None,
    };
    Register { node: name(node), boot_id: "first".into(), inventory: Arc::new(inventory), fault: None }
}

/// A [`tray`] that states its features and its type of GPU.
pub fn tray_with(node: &str, block: &str, features: &[&str], gpu_type: &str) -> Register {
    let mut tray = tray(node, block);
    let inventory = Arc::make_mut(&mut tray.inventory);
    inventory.features = features.iter().map(|name| name.to_string()).collect();
    inventory.gpu_type = Some(gpu_type.into());
    tray
}

pub fn found() -> Found {
    Found {
        cluster: Cluster { id: "bench".into(), epoch: 1, feature_level: FEATURE_LEVEL },
        config: Config::default(),
        topologies: Default::default(),
        operator: CreateToken {
            hash: Digest::of(b"secret"),
            caller: caller("operator", Role::Operator),
            lifetime: None,
            invitation: None,
        },
    }
}

pub fn submission(spec: JobSpec) -> Submit {
    Submit {
        task_dependencies: Vec::new(),
        spec: Arc::new(spec),
        environment: Arc::from([]),
        held: false,
        array: None,
        dependency: Default::default(),
    }
}

pub fn submit(spec: JobSpec) -> Action {
    Action::Submit(submission(spec))
}

impl Bench {
    pub fn founded(found: Found) -> Bench {
        let mut bench = Bench { state: State::default(), now: Time(1_000_000), effects: Vec::new() };
        bench.must(Command::Found(found));
        bench
    }

    /// Racks `r1`, `r2`, ... with these numbers of trays, named `r1t01` and so on.
    pub fn with_racks(sizes: &[u32]) -> Bench {
        let mut bench = Bench::founded(found());
        for (rack, size) in (1..).zip(sizes) {
            for slot in 1..=*size {
                bench.must(Command::Register(tray(&format!("r{rack}t{slot:02}"), &format!("r{rack}"))));
            }
        }
        bench
    }

    /// Applies one command as the next log entry.
    pub fn apply(&mut self, command: Command) -> Result<Reply, Refusal> {
        let mut applied = self.state.apply(self.state.index() + 1, self.now, [command]);
        self.effects.append(&mut applied.effects);
        applied.results.remove(0)
    }

    #[track_caller]
    pub fn must(&mut self, command: Command) -> Reply {
        self.apply(command).expect("the command takes effect")
    }

    pub fn wait(&mut self, span: Span) {
        self.now = self.now + span;
    }

    pub fn call(&mut self, caller: Caller, action: Action) -> Result<Reply, Refusal> {
        self.apply(Command::Call(Call { caller, request: None, action }))
    }

    /// Submits as the user `owner`.
    #[track_caller]
    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        let reply = self.call(caller("owner", Role::User), submit(spec));
        reply.expect("the job is accepted").job.expect("a submission makes a job")
    }

    /// Submits as the user `owner`, with an `--array` and a `--dependency`, either of which may be empty.
    pub fn submit_gated(&mut self, spec: JobSpec, array: &str, dependency: &str) -> Result<JobId, Refusal> {
        let array = (!array.is_empty()).then(|| array.parse().expect("a valid array"));
        let submit = Submit { array, dependency: self.dependency(dependency), ..submission(spec) };
        Ok(self.call(caller("owner", Role::User), Action::Submit(submit))?.job.expect("a submission makes a job"))
    }

    /// On jobs that are in the state.
    pub fn dependency(&self, text: &str) -> NewDependency {
        let written: rackem_text::dependency::Dependency = text.parse().expect("a valid dependency");
        let open = written.jobs.iter().map(|&(after, name)| {
            let (id, mut tasks) = (JobId(name.id), self.state.tasks(JobId(name.id)));
            let target = match name.index {
                None => Target { job: id, whole_array: tasks.next().is_some() },
                _ => Target {
                    job: tasks.find(|job| job.label() == name).expect("the task exists").id,
                    whole_array: false,
                },
            };
            Prerequisite { after, target, array: name.index.map(|_| id), index: name.index }
        });
        let dependency = Dependency {
            open: open.collect(),
            singleton: written.singleton,
            any: written.any,
            ..Dependency::default()
        };
        dependency.learn(|_| None).map_or_else(Default::default, |dependency| NewDependency {
            dependency: Some(dependency),
            as_of: self.state.sequence(),
        })
    }

    pub fn control(&mut self, job: JobId, action: JobAction) -> Result<Reply, Refusal> {
        self.call(caller("owner", Role::User), Action::ControlJob(ControlJob { job, action }))
    }

    pub fn control_nodes(&mut self, hostlist: &str, action: NodeAction) -> Result<Reply, Refusal> {
        let nodes = rackem_topology::hostlist::nodes(hostlist).expect("a valid hostlist");
        let action = Action::ControlNodes(ControlNodes { nodes, action, reason: String::new() });
        self.call(caller("operator", Role::Operator), action)
    }

    /// Applies a `topology.conf` or a `topology.yaml`, and then a configuration.
    #[track_caller]
    pub fn lay_out(&mut self, topology: &str, config: &str) {
        let parsed = rackem_topology::files::parse("topology", topology.as_bytes(), &mut |_| Err(String::new()));
        let topologies = parsed.expect("a valid topology").topologies;
        let config = Config::parse(config.as_bytes()).expect("a valid configuration");
        for action in [Action::ApplyTopologies(topologies), Action::Configure(config)] {
            self.call(caller("operator", Role::Operator), action).expect("the layout is accepted");
        }
    }

    #[track_caller]
    pub fn job(&self, id: JobId) -> &Job {
        self.state.job(id).expect("the job exists")
    }

    #[track_caller]
    pub fn node(&self, node: &str) -> &Node {
        self.state.node(&name(node)).expect("the node exists")
    }
}
