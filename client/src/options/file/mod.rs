//! Job files: TOML whose keys are the long options of `rackem submit`, `command`, and the job's roles.

mod keys;
mod roles;
#[cfg(test)]
mod tests;

use std::path::Path;

use rackem_text::settings::{self, Source};
use toml::de::DeTable;

use self::keys::{COMMAND, ENV, Key, Mistake, ROLES, SAME_BLOCK, SIDECAR};
pub use self::roles::FileRole;
use super::{Given, SUBMIT, apply, find};
use crate::api::Container;
use crate::{Error, RoleSpec, Submission};

/// What a job file says, checked, but not yet a [`Submission`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobFile {
    /// Empty if the file has none.
    pub command: Vec<String>,
    /// Its options. With roles, these and the command are the roles' defaults.
    pub given: Given,
    /// In the file's order.
    pub roles: Vec<FileRole>,
    /// The roles in each list lie in one block.
    pub same_block: Vec<Vec<String>>,
}

impl JobFile {
    /// A mistake is refused with its line.
    pub fn read(path: &Path) -> Result<JobFile, Error> {
        let bytes = rackem_disk::read_limited(path, settings::MAX_BYTES);
        let bytes = bytes.map_err(|error| Error::Setup(format!("{error:#}")))?;
        let mut file = JobFile::parse(&bytes).map_err(|error| Error::Setup(format!("{}: {error}", path.display())))?;
        for role in &mut file.roles {
            role.place = format!("{}: {}", path.display(), role.place);
        }
        Ok(file)
    }

    fn parse(bytes: &[u8]) -> Result<JobFile, rackem_text::Error> {
        settings::parse_with(bytes, &[ENV, "roles.*"], |root, source| {
            JobFile::of_table(root.get_ref(), source).map_err(|mistake| source.error(mistake.offset, &mistake.cause))
        })
    }

    fn of_table(table: &DeTable, source: &Source) -> Result<JobFile, Mistake> {
        let (mut file, mut same_block) = (JobFile::default(), None);
        for key in Key::all_in(table) {
            match key.name {
                COMMAND => file.command = key.command()?,
                ROLES => file.roles = roles::read(key, source)?,
                SAME_BLOCK => same_block = Some(key),
                SIDECAR => return Err(key.mistake("only a role can be a sidecar, so move this below its [roles.NAME]")),
                "role" => return Err(key.mistake("write each role as [roles.NAME]")),
                name => {
                    let option = find(name);
                    let option =
                        option.ok_or_else(|| key.mistake("a job has no such option; see `rackem submit --help`"))?;
                    file.given.insert(option.name, key.values(option)?);
                }
            }
        }
        if let Some(key) = same_block {
            file.same_block = roles::read_same_block(key, &file.roles)?;
        }
        Ok(file)
    }

    /// Each of these replaces the option of that name at the file's top level. Variables are replaced one by one.
    pub fn override_with(&mut self, given: Given) {
        for (name, values) in given {
            let own = self.given.entry(name).or_default();
            if name != ENV {
                own.clear();
            }
            own.extend(values);
        }
    }

    /// The first of these options that would have no effect at the top level, because every role has its own.
    pub fn overruled(&self, given: &Given) -> Option<String> {
        if self.roles.is_empty() {
            return None;
        }
        let in_all = |has_own: &dyn Fn(&Given) -> bool| self.roles.iter().all(|role| has_own(&role.given));
        let variable = |text: &str| text.split('=').next().unwrap_or_default().to_owned();
        given.iter().find_map(|(&name, values)| match name {
            ENV => {
                let sets =
                    |own: &Given, name: &str| own.get(ENV).into_iter().flatten().any(|one| variable(one) == name);
                let found = values.iter().map(|text| variable(text)).find(|name| in_all(&|own| sets(own, name)));
                found.map(|name| format!("--env {name}"))
            }
            "nodes" => in_all(&|own| own.contains_key(name) || own.contains_key("nodelist")).then(|| "--nodes".into()),
            // These add to a role's own.
            "nodelist" | "exclude" | "container-mounts" | "container-env" => None,
            _ => in_all(&|own| own.contains_key(name)).then(|| format!("--{name}")),
        })
    }

    /// A request cannot tell a role's `false` or 0 from a value that is left out, so the role would inherit the job's.
    /// Such a default goes to each of the other roles instead.
    fn hand_down_what_a_role_undoes(&mut self) {
        // The job's lists of nodes are no defaults: they hold for all of its roles.
        let defaults = SUBMIT.iter().filter(|one| !one.is_list && !["nodelist", "exclude"].contains(&one.name));
        for option in defaults {
            let is_nothing = |text: &String| {
                let mut job = Submission::default();
                let is_valid = option.set_in(&mut job, text).is_ok();
                job.spec.container.take_if(|container| *container == Container::default());
                is_valid && job == Submission::default()
            };
            let is_undone = self.roles.iter().filter_map(|role| role.given.get(option.name)).flatten().any(is_nothing);
            if is_undone && let Some(values) = self.given.remove(option.name) {
                for role in &mut self.roles {
                    role.given.entry(option.name).or_insert_with(|| values.clone());
                }
            }
        }
    }

    pub(crate) fn into_submission(mut self) -> Result<Submission, Error> {
        if let Some(idle) = self.roles.iter().find(|role| role.command.is_empty() && self.command.is_empty()) {
            return Err(Error::Setup(format!("{}: the role {} has no `command`", idle.place, idle.name)));
        }
        self.hand_down_what_a_role_undoes();
        let mut submission = Submission::new(self.command);
        apply(SUBMIT, &self.given, &mut submission)?;
        submission.spec.container.take_if(|container| *container == Container::default());
        for FileRole { name, command, sidecar, given, .. } in self.roles {
            // Not by `apply`, whose defaults would keep the role from inheriting.
            let mut role = RoleSpec::new(name, command).sidecar(sidecar);
            for (option, values) in given {
                role = values.iter().try_fold(role, |role, text| role.option(option, text))?;
            }
            submission = submission.role(role);
        }
        Ok(self.same_block.into_iter().fold(submission, Submission::same_block))
    }
}
