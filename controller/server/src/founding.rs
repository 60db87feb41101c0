//! Makes a new cluster's folders: its CA, its first token, and one folder for each process.
//!
//! ```text
//! ca.pem   endpoints   secrets/{ca.pem, ca.key, operator.token}   controllers/NAME/   nodes/NAME/
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rackem_disk::{Survive, private_folder, replace};
use rackem_proto::store as pb;
use rackem_state::command::{CreateToken, Found};
use rackem_state::{Caller, Cluster, Config, Digest, FEATURE_LEVEL, NodeName, Role, State, Time};
use rackem_topology::Topologies;

use crate::codec::Wire;
use crate::pki::Authority;
use crate::settings::{Listen, Settings};
use crate::store::Store;

/// Written last. It stays when the other folders have been moved to their hosts.
const ENDPOINTS: &str = "endpoints";

#[derive(Debug, Clone)]
pub struct Founder {
    pub name: NodeName,
    /// The name or IP address at which the others reach it.
    pub host: String,
    pub listen: Listen,
}

impl Founder {
    fn address(&self, port: u16) -> String {
        if self.host.contains(':') { format!("[{}]:{port}", self.host) } else { format!("{}:{port}", self.host) }
    }

    pub fn api_address(&self) -> String {
        self.address(self.listen.api.port())
    }
}

/// The folder that holds a cluster's other folders.
#[derive(Debug, Clone)]
pub struct ClusterFolder(pub PathBuf);

impl ClusterFolder {
    pub fn ca(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    pub fn controllers(&self) -> PathBuf {
        self.0.join("controllers")
    }

    pub fn nodes(&self) -> PathBuf {
        self.0.join("nodes")
    }

    fn secret(&self, name: &str) -> PathBuf {
        self.0.join("secrets").join(name)
    }

    pub fn is_founded(&self) -> bool {
        self.0.join(ENDPOINTS).exists()
    }

    /// The founders' API addresses.
    pub fn endpoints(&self) -> anyhow::Result<Vec<String>> {
        Ok(read(&self.0.join(ENDPOINTS))?.split_whitespace().map(Into::into).collect())
    }

    pub fn operator_token(&self) -> anyhow::Result<String> {
        Ok(read(&self.secret("operator.token"))?.trim().to_owned())
    }

    /// `token` becomes an operator's, for the Unix user `operator`.
    pub fn found(
        &self,
        founders: &[Founder],
        operator: &str,
        token: &str,
        config: Config,
        topologies: Topologies,
    ) -> anyhow::Result<()> {
        ensure!([1, 3, 5].contains(&founders.len()), "a cluster has 1, 3 or 5 controllers, not {}", founders.len());
        ensure!(!self.is_founded() && !self.controllers().exists(), "{} holds a cluster already", self.0.display());
        for (i, founder) in founders.iter().enumerate() {
            let clash = founders[..i]
                .iter()
                .find(|other| other.name == founder.name || other.api_address() == founder.api_address());
            ensure!(clash.is_none(), "controller {} repeats the name or the address of another", founder.name);
        }
        let cluster_id = hex::encode(rand::random::<[u8; 8]>());
        let found = Found {
            cluster: Cluster { id: cluster_id.clone(), epoch: 1, feature_level: FEATURE_LEVEL },
            config,
            topologies,
            operator: CreateToken {
                hash: Digest::of(token.as_bytes()),
                caller: Caller { user: operator.to_owned(), role: Role::Operator },
            },
        };
        State::default().apply(1, Time(0), [rackem_state::Command::Found(found.clone())]).results.remove(0)?;

        fs::create_dir_all(&self.0).with_context(|| format!("cannot create {}", self.0.display()))?;
        private_folder(&self.secret(""))?;
        let authority = Authority::create(&cluster_id)?;
        replace(&self.secret("ca.key"), Survive::PowerCut, authority.key().as_bytes())?;
        replace(&self.secret("operator.token"), Survive::PowerCut, format!("{token}\n").as_bytes())?;
        replace(&self.secret("ca.pem"), Survive::PowerCut, authority.certificate.as_bytes())?;
        replace(&self.ca(), Survive::PowerCut, authority.certificate.as_bytes())?;
        fs::set_permissions(self.ca(), std::os::unix::fs::PermissionsExt::from_mode(0o644))?;

        let controllers = (1..).zip(founders).map(|(id, founder)| pb::Controller {
            id,
            name: founder.name.to_string(),
            peer_address: founder.address(founder.listen.peer.port()),
            api_address: founder.api_address(),
        });
        let voters = pb::Voters { ids: (1..=founders.len() as u64).collect() };
        let membership = pb::Membership { configs: vec![voters], controllers: controllers.collect() };
        let staging = self.0.join("controllers.new");
        if staging.exists() {
            fs::remove_dir_all(&staging)?;
        }
        for (controller_id, founder) in (1..).zip(founders) {
            let folder = staging.join(founder.name.as_str());
            authority.controller(founder.name.as_str(), &founder.host)?.save(&folder)?;
            Settings { listen: founder.listen, addresses: Default::default() }.save(&folder)?;
            let identity = pb::Identity {
                cluster_id: cluster_id.clone(),
                epoch: found.cluster.epoch,
                controller_id,
                name: founder.name.to_string(),
                founders: Some(membership.clone()),
                found: found.to_wire(),
            };
            Store::create(&folder.join("store"), &identity)?;
        }
        fs::rename(staging, self.controllers())?;
        let endpoints: String = founders.iter().map(|founder| founder.api_address() + "\n").collect();
        Ok(replace(&self.0.join(ENDPOINTS), Survive::PowerCut, endpoints.as_bytes())?)
    }

    /// Gives each node that lacks one a folder with its certificate.
    pub fn certify_nodes(&self, nodes: &[NodeName]) -> anyhow::Result<()> {
        let authority = Authority::from_pem(read(&self.secret("ca.pem"))?, &read(&self.secret("ca.key"))?)?;
        for node in nodes {
            let folder = self.nodes().join(node.as_str());
            if !folder.join("cert.pem").exists() {
                authority.node(node)?.save(&folder)?;
            }
        }
        Ok(())
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
