//! Keeps a request from controllers that would drop a part of it, and run something else than was asked for.

use tonic::Code;

use crate::api::{Environment, JobSpec, ProbeLeaderRequest};
use crate::calls::rpc;
use crate::connection::Stub;
use crate::{Client, Error};

/// What a job asks of feature level 3.
#[derive(Debug, PartialEq)]
struct Needs {
    /// Below that level, the job is refused for this.
    feature: Option<&'static str>,
    /// Below that level, it runs with these warnings.
    warnings: Vec<String>,
}

impl Needs {
    fn of(spec: &JobSpec, environment: &Environment) -> Needs {
        let mut rest = spec.clone();
        let warnings = rest.drop_level_3_options();
        Needs { feature: rest.level_3_feature().or(environment.level_3_feature()), warnings }
    }
}

fn refusal(what: &str, level: u32) -> Error {
    let message = format!(
        "{what} needs feature level 3, and the cluster is at {level} until every controller and node supports more"
    );
    Error::Refused { code: Code::FailedPrecondition, message }
}

impl Client {
    /// The cluster's feature level. Below 3, a controller may be one that passes over the fields that it does not know.
    pub async fn feature_level(&self) -> Result<u32, Error> {
        // Any controller answers a probe at once, but it may be behind. The status waits for all of them.
        match self.call(ProbeLeaderRequest {}, rpc!(probe_leader)).await?.feature_level {
            level @ 3.. => Ok(level),
            _ => Ok(self.cluster().await?.value.feature_level),
        }
    }

    /// Refuses the feature, if there is one, below level 3.
    pub(crate) async fn require_level_3(&self, feature: Option<&str>) -> Result<(), Error> {
        let Some(what) = feature else { return Ok(()) };
        match self.feature_level().await? {
            3.. => Ok(()),
            level => Err(refusal(what, level)),
        }
    }

    /// Refuses a job that the cluster's level is too low for, and otherwise warns of what it will go without.
    pub(crate) async fn check_level(&self, spec: &JobSpec, environment: &Environment) -> Result<Vec<String>, Error> {
        let Needs { feature, warnings } = Needs::of(spec, environment);
        self.require_level_3(feature).await?;
        let is_to_warn = !warnings.is_empty() && self.feature_level().await? < 3;
        Ok(if is_to_warn { warnings } else { Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::JobKind;
    use crate::{RoleSpec, Submission};

    fn needs(job: &Submission) -> Needs {
        Needs::of(&job.spec, &job.environment)
    }

    #[test]
    fn each_option_that_the_last_release_lacks_needs_level_3() {
        for (name, text, expected) in [
            ("nodes", "2-4", Some("a range of sizes")),
            ("resize", "live", Some("--resize")),
            ("restart", "segment", Some("--restart")),
            ("run-on-spares", "true", Some("--run-on-spares")),
            ("requeue-on-exit", "3", Some("--requeue-on-exit")),
            ("no-requeue-on-exit", "3", Some("--no-requeue-on-exit")),
            ("constraint", "ib", Some("--constraint")),
            ("gpu-type", "gb200", Some("--gpu-type")),
            ("notify", "end,time-limit-90", Some("--notify")),
            ("mail-user", "ada@example.org", Some("--mail-user")),
            ("reservation", "demo", Some("--reservation")),
            ("kill-on-invalid-dep", "true", Some("--kill-on-invalid-dep")),
            ("container-save", "/a.sqsh", Some("--container-save")),
            ("cpu-bind", "cores", Some("--cpu-bind")),
            ("mem-bind", "local", Some("--mem-bind")),
            ("nodes", "2", None),
            ("restart", "gang", None),
            ("spares", "1", None),
            ("no-mpi", "true", None),
        ] {
            let job = Submission::new(["true"]).option(name, text).unwrap();
            assert_eq!(needs(&job), Needs { feature: expected, warnings: Vec::new() }, "--{name} {text}");
        }
        let with_roles = Submission::of_roles([RoleSpec::new("a", ["true"])]);
        assert_eq!(needs(&with_roles).feature, Some("a job with roles"));
    }

    #[test]
    fn a_batch_job_that_takes_all_of_its_nodes_needs_no_level() {
        let mut job = Submission::new(["true"]);
        job.spec.set_kind(JobKind::Batch);
        (job.spec.all_cpus, job.spec.all_memory) = (true, true);
        assert_eq!(needs(&job), Needs { feature: None, warnings: Vec::new() });
    }

    #[test]
    fn a_batch_job_goes_without_its_constraint_and_not_without_its_range() {
        let mut job = Submission::new(["true"]).option("constraint", "ib").unwrap();
        job.spec.set_kind(JobKind::Batch);
        let warnings = vec!["--constraint is ignored until the cluster reaches feature level 3".into()];
        assert_eq!(needs(&job), Needs { feature: None, warnings });
        assert_eq!(needs(&job.node_range(1..=2)).feature, Some("a range of sizes"));
    }
}
