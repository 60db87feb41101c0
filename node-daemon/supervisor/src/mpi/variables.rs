//! The variables by which a rank finds its servers.

use rackem_proto::api::Variable;
use rackem_proto::node::{MpiWorld, TaskSetup};

/// Above the descriptors that shell scripts use.
pub const PMI_FD: i32 = 100;
/// PMIx's name for the server itself.
pub const SERVER_NAME: &str = "rackem-server";

/// Open MPI 4 looks for a server only under a launcher that it knows. Without this, each rank is a world of one.
const ANY_LAUNCHER: (&str, &str) = ("OMPI_MCA_schizo", "^orte");
/// MPICH 5 will not choose between PMI and PMIx. Where it was built without PMI-1, this means whichever it has.
const MPICH_PROTOCOL: (&str, &str) = ("MPIR_CVAR_PMI_VERSION", "1");

/// Whether the variable is one of those below, which a task must not inherit from the rank that started it.
pub fn is_a_ranks(name: &[u8], value: &[u8]) -> bool {
    const STARTS: &str = "PMI_FD PMI_RANK PMI_SIZE PMI_JOBID PMIX_NAMESPACE PMIX_RANK PMIX_SERVER_ PMIX_SYSTEM_TMPDIR \
        PMIX_HOSTNAME PMIX_SECURITY_MODE PMIX_GDS_MODULE PMIX_BFROP_BUFFER_TYPE";
    STARTS.split(' ').any(|start| name.starts_with(start.as_bytes()))
        || [ANY_LAUNCHER, MPICH_PROTOCOL].iter().any(|ours| (name, value) == (ours.0.as_bytes(), ours.1.as_bytes()))
}

fn has(setup: &TaskSetup, name: &str) -> bool {
    setup.variables.iter().any(|one| one.name == name.as_bytes())
}

pub struct Rank<'a> {
    pub world: &'a MpiWorld,
    pub node: &'a str,
    /// PMIx's.
    pub port: u16,
    pub rank: u32,
    pub is_slurm: bool,
}

impl Rank<'_> {
    /// Adds those that the user has not set.
    pub fn tell(&self, setup: &mut TaskSetup) {
        let (world, rank) = (self.world, self.rank.to_string());
        let timeout = (world.timeout_ms / 1_000).to_string();
        let size = world.ranks.as_ref().map_or(0, |ranks| ranks.size);
        let mut all = vec![
            ("PMI_FD", PMI_FD.to_string()),
            ("PMI_RANK PMIX_RANK", rank),
            (MPICH_PROTOCOL.0, MPICH_PROTOCOL.1.into()),
            ("PMI_SIZE", size.to_string()),
            ("PMI_JOBID PMIX_NAMESPACE", world.name.clone()),
            (
                "PMIX_SERVER_URI41 PMIX_SERVER_URI4 PMIX_SERVER_URI3 PMIX_SERVER_URI21 PMIX_SERVER_URI2",
                format!("{SERVER_NAME}.0;tcp4://127.0.0.1:{}", self.port),
            ),
            ("PMIX_SERVER_TMPDIR PMIX_SYSTEM_TMPDIR", world.folder.clone()),
            ("PMIX_HOSTNAME", self.node.to_owned()),
            // Every libpmix has these two, in any image.
            ("PMIX_SECURITY_MODE PMIX_MCA_psec", "native".into()),
            ("PMIX_GDS_MODULE PMIX_MCA_gds", "hash".into()),
            ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
            // The server starts while the first rank waits. One that gave up might run as a world of one.
            ("PMIX_MCA_ptl_base_handshake_wait_time", timeout),
        ];
        if !self.is_slurm {
            all.push((ANY_LAUNCHER.0, ANY_LAUNCHER.1.into()));
        }
        for (names, value) in &all {
            for name in names.split(' ') {
                if !has(setup, name) {
                    setup.variables.push(Variable { name: name.into(), value: value.clone().into() });
                }
                setup.container.iter_mut().for_each(|container| container.firm_variables.push(name.into()));
            }
        }
    }
}
