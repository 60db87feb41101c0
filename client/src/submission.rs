//! Describing a job.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::api::moment::When;
use crate::api::{Container, Environment, JobSpec, Moment, RequeueOn, Resize, Restart, SameBlock, Variable, Warning};
use crate::options::{self, JobFile};
use crate::{Error, RoleSpec};

/// A job to submit. Each option of `rackem submit` has a method, and the fields hold all of them.
#[derive(Debug, Clone, Default, PartialEq)]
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

/// One that the wire cannot hold is as long as it can be, and the controller refuses that.
pub(crate) fn wire_duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

pub(crate) fn absolute(folder: &Path) -> Result<String, String> {
    let folder = std::path::absolute(folder).map_err(|error| format!("cannot find the working folder: {error}"))?;
    folder.to_str().map(Into::into).ok_or_else(|| format!("the path {} is not UTF-8", folder.display()))
}

include!(concat!(env!("OUT_DIR"), "/methods.rs"));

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

    /// What a job file describes. It starts in this process's folder unless the file says otherwise, and has none of
    /// this process's environment.
    pub fn from_file(file: JobFile) -> Result<Submission, Error> {
        file.into_submission()
    }

    /// A job of several shapes, ranked in this order. What is set on the job is each role's default.
    ///
    /// ```
    /// use rackem_client::{RoleSpec, Submission};
    ///
    /// let server = RoleSpec::new("server", ["python", "serve.py"]).nodes(4).sidecar(true);
    /// let client = RoleSpec::new("client", ["python", "ask.py"]).gpus_per_node(0);
    /// let job = Submission::of_roles([server, client]).same_block(["server", "client"]);
    /// ```
    pub fn of_roles(roles: impl IntoIterator<Item = RoleSpec>) -> Submission {
        roles.into_iter().fold(Submission::new([""; 0]), Submission::role)
    }

    /// Adds a role, after those that it has. The job's own command is then only the roles' default.
    #[must_use]
    pub fn role(mut self, role: RoleSpec) -> Submission {
        self.spec.roles.push(role.into());
        self
    }

    /// The roles with these names lie in one block. Each call makes another group.
    #[must_use]
    pub fn same_block(mut self, roles: impl IntoIterator<Item = impl Into<String>>) -> Submission {
        self.spec.same_block.push(SameBlock { roles: roles.into_iter().map(Into::into).collect() });
        self
    }

    /// It starts with as many whole segments as fit, within this range of nodes.
    #[must_use]
    pub fn node_range(mut self, nodes: RangeInclusive<u32>) -> Submission {
        let (least, most) = nodes.into_inner();
        (self.spec.nodes, self.spec.max_nodes) = (Some(least), (most != least).then_some(most));
        self
    }

    /// With a range of sizes, it also grows onto idle nodes and gives them back, in this way.
    #[must_use]
    pub fn resize(mut self, how: Resize) -> Submission {
        self.spec.set_resize(how);
        self
    }

    /// What a node's fault stops and starts again.
    #[must_use]
    pub fn restart(mut self, what: Restart) -> Submission {
        self.spec.set_restart(what);
        self
    }

    /// Sets the option of `rackem submit` with this long name, from text as that would take it.
    pub fn option(mut self, name: &str, text: &str) -> Result<Submission, Error> {
        let option = options::find(name).ok_or_else(|| Error::Setup(format!("there is no option --{name}")))?;
        option.set_in(&mut self, text)?;
        Ok(self)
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
        self.spec.working_dir = absolute(folder.as_ref()).map_err(Error::Setup)?;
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

    /// Sends each task the signal with this Linux number, `lead` before a time limit or a preemption stops it.
    #[must_use]
    pub fn warning(mut self, signal: u32, lead: Duration) -> Submission {
        self.spec.warning = Some(Warning { signal, lead: Some(wire_duration(lead)), script: false });
        self
    }

    /// Starts the job again after these faults of its own, as it is after a preemption or a node's fault.
    #[must_use]
    pub fn requeue_on(mut self, faults: impl IntoIterator<Item = RequeueOn>) -> Submission {
        self.spec.requeue_on = faults.into_iter().map(Into::into).collect();
        self
    }

    /// Tells the job's owner of these, through the operator's mail program or webhook.
    #[must_use]
    pub fn notify(mut self, occasions: impl IntoIterator<Item = crate::api::NotifyOn>) -> Submission {
        self.spec.notify = occasions.into_iter().map(Into::into).collect();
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
        self.spec.begin = Some(Moment { when: Some(When::After(wire_duration(delay))) });
        self
    }
}
