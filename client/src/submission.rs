//! Describing a job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::Error;
use crate::api::moment::When;
use crate::api::{Container, Environment, JobSpec, Moment, RequeueOn, Variable, Warning};

/// A job to submit. The methods set the usual options, and the fields hold all of them.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Submission {
    /// What to run, and on what.
    pub spec: JobSpec,
    /// What its processes start with.
    pub environment: Environment,
    /// Keeps it pending until it is released.
    pub held: bool,
}

fn variable(name: impl Into<OsString>, value: impl Into<OsString>) -> Variable {
    Variable { name: name.into().into_vec(), value: value.into().into_vec() }
}

impl Submission {
    /// One task on one whole node, in `/`, with none of the caller's environment.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Submission {
        let spec = JobSpec {
            command: command.into_iter().map(Into::into).collect(),
            working_dir: "/".into(),
            ..JobSpec::default()
        };
        Submission { spec, environment: Environment::default(), held: false }
    }

    /// Takes this process's folder, environment and umask, as `rackem submit` does.
    pub fn inherit(self) -> Result<Submission, Error> {
        self.inherit_environment().working_dir(".")
    }

    /// Takes this process's environment and umask.
    #[must_use]
    pub fn inherit_environment(mut self) -> Submission {
        // A name with `=` in it can be in an environment, but no program can ask for it.
        let variables = std::env::vars_os().map(|(name, value)| variable(name, value));
        self.environment.inherited = variables.filter(|variable| !variable.name.contains(&b'=')).collect();
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        self.environment.umask =
            status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
        self
    }

    /// The folder in which tasks start. A relative one starts from this process's.
    pub fn working_dir(mut self, folder: impl AsRef<Path>) -> Result<Submission, Error> {
        let folder = std::path::absolute(folder)
            .map_err(|error| Error::Setup(format!("cannot find the working folder: {error}")))?;
        let text =
            folder.to_str().ok_or_else(|| Error::Setup(format!("the path {} is not UTF-8", folder.display())))?;
        self.spec.working_dir = text.to_owned();
        Ok(self)
    }

    /// Sets a variable. It replaces an inherited one, and any of rackem's other than `RACKEM_*`.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Submission {
        self.environment.explicit.push(variable(name, value));
        self
    }

    /// Runs the tasks in a container. Only its `image` is required.
    #[must_use]
    pub fn container(mut self, container: Container) -> Submission {
        self.spec.container = Some(container);
        self
    }

    /// What listings call the job.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Submission {
        self.spec.name = name.into();
        self
    }

    /// The size of the gang.
    #[must_use]
    pub fn nodes(mut self, nodes: u32) -> Submission {
        self.spec.nodes = Some(nodes);
        self
    }

    /// Each run of this many node ranks shares a block. It must divide the nodes.
    #[must_use]
    pub fn segment(mut self, nodes: u32) -> Submission {
        self.spec.segment = Some(nodes);
        self
    }

    /// Fewer than all lets other jobs share the nodes.
    #[must_use]
    pub fn gpus_per_node(mut self, gpus: u32) -> Submission {
        self.spec.gpus_per_node = Some(gpus);
        self
    }

    /// The features that every node must have, such as `ib&(nvme|ssd)`.
    #[must_use]
    pub fn constraint(mut self, expression: impl Into<String>) -> Submission {
        self.spec.constraint = expression.into();
        self
    }

    /// The type of every node's GPUs, or whole words of it: `gb200` means `nvidia_gb200` too.
    #[must_use]
    pub fn gpu_type(mut self, name: impl Into<String>) -> Submission {
        self.spec.gpu_type = name.into();
        self
    }

    /// A node that hears from no leader for this long stops its tasks, even in an outage of the controllers.
    #[must_use]
    pub fn fence_after(mut self, after: Duration) -> Submission {
        self.spec.fence_after = after.try_into().ok();
        self
    }

    /// The team whose budget is charged, such as `nlp/pretrain`.
    #[must_use]
    pub fn account(mut self, path: impl Into<String>) -> Submission {
        self.spec.account = path.into();
        self
    }

    /// The lease: how long each attempt cannot be preempted. Zero is free and unprotected.
    #[must_use]
    pub fn min_runtime(mut self, lease: Duration) -> Submission {
        self.spec.min_runtime = lease.try_into().ok();
        self
    }

    /// Sends each task the signal with this Linux number, `lead` before a time limit or a preemption stops it.
    #[must_use]
    pub fn warning(mut self, signal: u32, lead: Duration) -> Submission {
        self.spec.warning = Some(Warning { signal, lead: lead.try_into().ok(), script: false });
        self
    }

    /// Holds this many more nodes in each segment's block, to take the place of nodes that fail.
    #[must_use]
    pub fn spares(mut self, per_segment: u32) -> Submission {
        self.spec.spares = per_segment;
        self
    }

    /// Starts the job again after these faults of its own, as it is after a preemption or a node's fault.
    #[must_use]
    pub fn requeue_on(mut self, faults: impl IntoIterator<Item = RequeueOn>) -> Submission {
        self.spec.requeue_on = faults.into_iter().map(Into::into).collect();
        self
    }

    /// Ends the job once this many attempts have ended by its own fault. Alone, it requeues on failure.
    #[must_use]
    pub fn max_attempts(mut self, attempts: u32) -> Submission {
        self.spec.max_attempts = Some(attempts);
        self
    }

    /// Aborts an attempt whose tasks have not all started this long after its nodes were allocated.
    #[must_use]
    pub fn start_timeout(mut self, timeout: Duration) -> Submission {
        self.spec.start_timeout = timeout.try_into().ok();
        self
    }

    /// Flags the job once a rank is absent, a heartbeat silent or every GPU idle for this long. Zero is never.
    #[must_use]
    pub fn stall_timeout(mut self, timeout: Duration) -> Submission {
        self.spec.stall_timeout = timeout.try_into().ok();
        self
    }

    /// For each attempt.
    #[must_use]
    pub fn time_limit(mut self, limit: Duration) -> Submission {
        self.spec.time_limit = limit.try_into().ok();
        self
    }

    /// Makes a job for each index of a list such as `0-15:2,99`. With `%4` after it, 4 run at once.
    #[must_use]
    pub fn array(mut self, indexes: impl Into<String>) -> Submission {
        self.spec.array = indexes.into();
        self
    }

    /// Keeps it out of the queue until conditions such as `afterok:7:8,singleton` are met.
    #[must_use]
    pub fn dependency(mut self, conditions: impl Into<String>) -> Submission {
        self.spec.dependency = conditions.into();
        self
    }

    /// Keeps it out of the queue until this time.
    #[must_use]
    pub fn begin_at(mut self, time: SystemTime) -> Submission {
        self.spec.begin = Some(Moment { when: Some(When::At(time.into())) });
        self
    }

    /// Keeps it out of the queue for this long after the controller takes it.
    #[must_use]
    pub fn begin_after(mut self, delay: Duration) -> Submission {
        let longest = prost_types::Duration { seconds: i64::MAX, nanos: 0 };
        self.spec.begin = Some(Moment { when: Some(When::After(delay.try_into().unwrap_or(longest))) });
        self
    }

    /// A note that everyone who lists jobs can read.
    #[must_use]
    pub fn comment(mut self, text: impl Into<String>) -> Submission {
        self.spec.comment = text.into();
        self
    }
}
