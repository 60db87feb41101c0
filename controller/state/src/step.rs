//! The tasks that an attempt starts by itself. Later steps are the nodes' business, and are not state.

use std::sync::Arc;

use serde::Serialize;

use crate::spec::{in_range, within};
use crate::{Digest, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Step {
    pub command: Vec<String>,
    pub working_dir: String,
    /// The variables, and any script, stay out of memory, under this hash.
    pub environment: Digest,
    /// A file name pattern.
    pub output: Option<String>,
    pub separate_stderr: bool,
    pub tasks_per_node: u32,
    /// `None` is tasks on every node.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub kind: Option<Kind>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub error: Option<String>,
    /// `None` appends.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub open_mode: Option<OpenMode>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub container: Option<Arc<Container>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Kind {
    /// One task, on the first node.
    Batch,
    /// No task, until it is cancelled.
    Allocation,
    /// No task, until a step ends it.
    Session,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum OpenMode {
    Truncate,
    /// Unless the job has run before.
    TruncateFirst,
}

/// Pyxis's options.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Container {
    pub image: String,
    pub mounts: Vec<String>,
    pub workdir: String,
    pub name: String,
    pub mount_home: bool,
    pub remap_root: bool,
    pub read_only: bool,
    pub keep_variables: Vec<String>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub save: String,
}

impl Container {
    /// In a step, the image may be that of a container that exists.
    pub fn validate(&self) -> Result<(), String> {
        use rackem_text::container::{image, mount, name};
        within("--container-image", self.image.len(), limits::PATH_BYTES)?;
        within("--container-workdir", self.workdir.len(), limits::PATH_BYTES)?;
        within("--container-save", self.save.len(), limits::PATH_BYTES)?;
        let lists = [
            ("--container-mounts", &self.mounts, limits::CONTAINER_MOUNTS, limits::PATH_BYTES),
            ("--container-env", &self.keep_variables, limits::CONTAINER_VARIABLES, limits::NAME_BYTES),
        ];
        for (flag, list, most, bytes) in lists {
            if list.len() > most {
                return Err(format!("{flag} has {} entries, and the limit is {most}", list.len()));
            }
            list.iter().try_for_each(|entry| within(&format!("an entry of {flag}"), entry.len(), bytes))?;
        }
        if !self.image.is_empty() {
            image(&self.image).map_err(|error| error.0)?;
        }
        if !self.name.is_empty() {
            name(&self.name).map_err(|error| error.0)?;
        }
        self.mounts.iter().try_for_each(|text| mount(text).map(drop)).map_err(|error| error.0)?;
        match self.keep_variables.iter().find(|name| name.is_empty() || name.contains('=')) {
            Some(name) => Err(format!("--container-env takes the names of variables, and {name:?} is not one")),
            None => Ok(()),
        }
    }
}

impl Step {
    /// Its parts of no fixed size.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        fn saved(container: &Container) -> Option<&String> {
            Some(&container.save).filter(|path| !path.is_empty())
        }
        let container = self.container.iter().flat_map(|one| {
            [&one.image, &one.workdir, &one.name]
                .into_iter()
                .chain(saved(one))
                .chain(&one.mounts)
                .chain(&one.keep_variables)
        });
        let files = self.output.iter().chain(&self.error);
        self.command.iter().chain([&self.working_dir]).chain(files).chain(container).map(String::as_str)
    }

    pub fn has_tasks(&self) -> bool {
        matches!(self.kind, None | Some(Kind::Batch))
    }

    pub fn validate(&self) -> Result<(), String> {
        in_range("--tasks-per-node", self.tasks_per_node, limits::TASKS_PER_NODE)?;
        if self.kind.is_some() && self.tasks_per_node != 1 {
            return Err("a batch script or an allocation takes no --tasks-per-node; its steps do".into());
        }
        if self.has_tasks() && self.command.first().is_none_or(String::is_empty) {
            return Err("the job has no command".into());
        }
        if !self.has_tasks() && (self.output.is_some() || self.error.is_some() || self.container.is_some()) {
            return Err("an allocation starts nothing, so it takes no output file or container; its steps do".into());
        }
        // Linux counts a pointer and a terminator for each argument.
        within("the command", self.command.iter().map(|word| word.len() + 9).sum(), limits::COMMAND_BYTES)?;
        for (i, word) in self.command.iter().enumerate() {
            within(&format!("argument {i}"), word.len(), limits::ARGUMENT_BYTES)?;
        }
        within("the working folder's path", self.working_dir.len(), limits::PATH_BYTES)?;
        if !self.working_dir.starts_with('/') {
            return Err(format!("the working folder {:?} is not an absolute path", self.working_dir));
        }
        if self.texts().any(|text| text.contains('\0')) {
            return Err("the command, a path or the output pattern contains a NUL byte".into());
        }
        for pattern in self.output.iter().chain(&self.error) {
            within("the output pattern", pattern.len(), limits::PATH_BYTES)?;
            rackem_text::pattern::check(pattern).map_err(|error| error.0)?;
        }
        self.container.as_deref().map_or(Ok(()), Container::validate)
    }
}
