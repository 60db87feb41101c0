//! What a step cannot have in an attempt that began below feature level 3.

use rackem_proto::api::{StepShape, StepSpec};

pub const REFUSAL: &str = "--container-save, a heterogeneous step, and a plane or arbitrary distribution, need a job that began at feature level 3";
pub const WARNING: &str = "warning: this job began below feature level 3, so its tasks get no MPI server and would \
    each run alone, and a step's --mem and its bindings may have no effect";

/// These ran before that level, and so are not refused.
pub fn may_miss_level_3(spec: &StepSpec, tasks: usize) -> bool {
    let may_use_mpi = tasks > 1 && spec.environment.as_ref().is_some_and(|own| own.slurm && !own.no_mpi);
    let binds_memory = spec.environment.as_ref().is_some_and(|own| !own.mem_bind.is_empty());
    let binds = |shape: &StepShape| shape.bound_cpus.is_some() || shape.closest_gpus || !shape.gpu_masks.is_empty();
    may_use_mpi || binds_memory || spec.shape.as_ref().is_some_and(|shape| shape.memory_bytes.is_some() || binds(shape))
}
