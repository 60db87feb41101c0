//! Running the cluster's group checks on some nodes.

use std::time::Duration;

use crate::api::{CheckNodesRequest, GetNodeCheckRequest, GetNodeCheckResponse};
use crate::calls::rpc;
use crate::connection::Stub;
use crate::{Client, Error};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Client {
    /// Runs the group checks on the nodes of a hostlist, takes the bad ones out of service, and gives what they have
    /// found. They go on if this call is dropped. For operators.
    pub async fn check_nodes(&self, hostlist: &str) -> Result<GetNodeCheckResponse, Error> {
        let message = |request_id| CheckNodesRequest { request_id, nodes: hostlist.into() };
        let id = self.change(message, rpc!(check_nodes)).await?.id;
        let mut pause = FIRST_PAUSE;
        loop {
            let answer = self.read(GetNodeCheckRequest { id }, rpc!(get_node_check), |answer| answer.stale).await?;
            if answer.done {
                return Ok(answer);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
