//! What a job's or a step's tasks are to run: checked on the way in, and put back into the API's terms on the way out.

use std::sync::Arc;

use prost::Message;
use rackem_proto::api as pb;
use rackem_state::{Container, Digest, Kind, OpenMode, Step, limits};
use rackem_text::excerpt;

/// To a task, these two paths are its ordinary output.
pub fn file(pattern: &str) -> Option<String> {
    (!["", "/dev/stdout", "/dev/stderr"].contains(&pattern)).then(|| pattern.to_owned())
}

pub fn open_mode(wire: i32) -> Result<Option<OpenMode>, String> {
    Ok(match pb::OpenMode::try_from(wire).map_err(|_| format!("{wire} is not a known open mode"))? {
        pb::OpenMode::Unspecified => None,
        pb::OpenMode::Truncate => Some(OpenMode::Truncate),
        pb::OpenMode::TruncateFirst => Some(OpenMode::TruncateFirst),
    })
}

pub fn container(wire: &pb::Container) -> Arc<Container> {
    let pb::Container { image, mounts, workdir, name, mount_home, remap_root, read_only, keep_variables } =
        wire.clone();
    Arc::new(Container { image, mounts, workdir, name, mount_home, remap_root, read_only, keep_variables })
}

pub fn first_step(wire: &pb::JobSpec, environment: Digest) -> Result<Step, String> {
    let kind = pb::JobKind::try_from(wire.kind).map_err(|_| format!("{} is not a known kind of job", wire.kind))?;
    Ok(Step {
        command: wire.command.clone(),
        working_dir: wire.working_dir.clone(),
        environment,
        output: file(&wire.output),
        separate_stderr: wire.separate_stderr,
        tasks_per_node: wire.tasks_per_node.unwrap_or(1),
        kind: match kind {
            pb::JobKind::Unspecified => None,
            pb::JobKind::Batch => Some(Kind::Batch),
            pb::JobKind::Allocation => Some(Kind::Allocation),
            pb::JobKind::Session => Some(Kind::Session),
        },
        error: file(&wire.error),
        open_mode: open_mode(wire.open_mode)?,
        container: wire.container.as_ref().map(container),
    })
}

/// The parts of a job's spec that its first step gives. Only `own` has those that are the owner's to see.
pub fn view(step: &Step, own: bool) -> pb::JobSpec {
    let public = pb::JobSpec {
        separate_stderr: step.separate_stderr,
        tasks_per_node: Some(step.tasks_per_node),
        kind: match step.kind {
            None => pb::JobKind::Unspecified,
            Some(Kind::Batch) => pb::JobKind::Batch,
            Some(Kind::Allocation) => pb::JobKind::Allocation,
            Some(Kind::Session) => pb::JobKind::Session,
        } as i32,
        open_mode: match step.open_mode {
            None => pb::OpenMode::Unspecified,
            Some(OpenMode::Truncate) => pb::OpenMode::Truncate,
            Some(OpenMode::TruncateFirst) => pb::OpenMode::TruncateFirst,
        } as i32,
        ..pb::JobSpec::default()
    };
    if !own {
        return public;
    }
    let container = step.container.as_deref().cloned().map(|container| {
        let Container { image, mounts, workdir, name, mount_home, remap_root, read_only, keep_variables } = container;
        pb::Container { image, mounts, workdir, name, mount_home, remap_root, read_only, keep_variables }
    });
    pb::JobSpec {
        command: step.command.clone(),
        working_dir: step.working_dir.clone(),
        output: step.output.clone().unwrap_or_default(),
        error: step.error.clone().unwrap_or_default(),
        container,
        ..public
    }
}

pub fn check_environment(environment: &pb::Environment) -> Result<(), String> {
    let mut total = 0;
    for pb::Variable { name, value } in environment.inherited.iter().chain(&environment.explicit) {
        let shown = || excerpt(&String::from_utf8_lossy(name), 60);
        if name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0) {
            return Err(format!("the variable {:?} has no name, or an = in its name, or a NUL byte", shown()));
        }
        if name.len() + 1 + value.len() > limits::ARGUMENT_BYTES {
            return Err(format!(
                "the variable {} is longer than the limit of {} bytes",
                shown(),
                limits::ARGUMENT_BYTES
            ));
        }
        total += name.len() + value.len() + 10;
    }
    if total > limits::ENVIRONMENT_BYTES {
        return Err(format!("the environment has {total} bytes, and the limit is {}", limits::ENVIRONMENT_BYTES));
    }
    if environment.umask > Some(0o777) {
        return Err("the umask is above 0777".into());
    }
    if let Some(number) = environment
        .limits
        .keys()
        .find(|number| !rackem_proto::RESOURCE_LIMITS.iter().any(|(_, known)| known == *number))
    {
        return Err(format!("{number} is not a resource limit that tasks can be given"));
    }
    match &environment.script {
        script if script.len() > limits::SCRIPT_BYTES => {
            Err(format!("the script has {} bytes, and the limit is {}", script.len(), limits::SCRIPT_BYTES))
        }
        script if !script.is_empty() && !script.starts_with(b"#!") => Err("the script does not begin with #!".into()),
        _ => Ok(()),
    }
}

/// Sorted, so that equal environments are stored once.
pub fn stored_environment(mut environment: pb::Environment) -> Result<Vec<u8>, String> {
    check_environment(&environment)?;
    environment.inherited.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(environment.encode_to_vec())
}
