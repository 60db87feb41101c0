//! The half of a job that only its nodes read. It is stored as the very message that a launch carries.

use anyhow::Context;
use rackem_proto::{api, node};
use rackem_state::{Container, Digest, Kind, OpenMode, Step};

use super::{Wire, required, wire};

/// The API's enums have their first value where the state has `None`.
macro_rules! optional_enum {
    ($name:ident as $wire:ident, $what:literal { $($variant:ident),* }) => {
        wire!(
            Option<$name> as i32,
            |this| match this {
                None => api::$wire::Unspecified,
                $(Some($name::$variant) => api::$wire::$variant),*
            } as i32,
            |stored| match api::$wire::try_from(stored).ok().with_context(|| format!("{stored} is not a known {}", $what))? {
                api::$wire::Unspecified => None,
                $(api::$wire::$variant => Some($name::$variant)),*
            }
        );
    };
}

optional_enum!(Kind as JobKind, "kind of job" { Batch, Allocation, Session });
optional_enum!(OpenMode as OpenMode, "open mode" { Truncate, TruncateFirst });

mod container {
    use rackem_proto::api as pb;
    use rackem_state::Container;

    use super::Wire;

    crate::codec::messages! {
        Container { image, mounts, workdir, name, mount_home, remap_root, read_only, keep_variables, save }
    }
}

wire!(
    Step as node::Step,
    |this| node::Step {
        command: this.command.clone(),
        working_dir: this.working_dir.clone(),
        environment: this.environment.0.to_vec(),
        output: this.output.clone().unwrap_or_default(),
        separate_stderr: this.separate_stderr,
        tasks_per_node: this.tasks_per_node,
        kind: this.kind.to_wire(),
        error: this.error.clone().unwrap_or_default(),
        open_mode: this.open_mode.to_wire(),
        container: this.container.as_deref().map(Container::to_wire),
    },
    |stored| Step {
        command: stored.command,
        working_dir: stored.working_dir,
        environment: Digest(stored.environment[..].try_into().context("an environment's hash has 32 bytes")?),
        output: Some(stored.output).filter(|pattern| !pattern.is_empty()),
        separate_stderr: stored.separate_stderr,
        tasks_per_node: stored.tasks_per_node,
        kind: Wire::from_wire(stored.kind)?,
        error: Some(stored.error).filter(|pattern| !pattern.is_empty()),
        open_mode: Wire::from_wire(stored.open_mode)?,
        container: stored.container.map(Wire::from_wire).transpose()?,
    }
);
required!(Step as node::Step);
