//! What a name on a command line stands for.

use rackem_client::JobRef;
use rackem_topology::Topologies;

use crate::exit::{Exit, Outcome};

/// An array's first task has the array's id, and by that it means only itself. `12_*` is all of them.
pub fn job(text: &str) -> Result<JobRef, rackem_text::Error> {
    let is_own = |name| std::env::var(name).is_ok_and(|id| id == text.trim());
    let own =
        std::env::var("RACKEM_ARRAY_TASK_ID").ok().filter(|_| is_own("RACKEM_JOB_ID") && is_own("RACKEM_ARRAY_JOB_ID"));
    own.map_or(text.to_owned(), |index| format!("{}_{index}", text.trim())).parse()
}

/// Without a name, the default one.
pub fn topology<'a>(topologies: &'a Topologies, name: Option<&str>) -> Outcome<&'a rackem_topology::Topology> {
    topologies.get(name).ok_or_else(|| {
        let names: Vec<_> = topologies.list.iter().map(|topology| topology.name.as_str()).collect();
        Exit::bad_input(format!("there is no topology {}; there are {}", name.unwrap_or_default(), names.join(", ")))
    })
}

/// The Unix user who runs the command.
pub fn own_user() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or_else(|| format!("uid{uid}"), |user| user.name)
}
