//! `scontrol reboot`.

use rackem_client::api::NodeAction;
use rackem_topology::hostlist;

use super::choose;
use crate::{client, warn};
use rackem_console::exit::{Exit, Outcome};

pub async fn run(words: &[String]) -> Outcome {
    let (mut is_asap, mut next_state, mut reason, mut lists) = (false, None, "", Vec::new());
    for word in words {
        match word.split_once('=') {
            Some((key, value)) => match choose(Some(&key.into()), "reason nextstate")? {
                "reason" => reason = value,
                _ => next_state = Some(choose(Some(&value.into()), "RESUME DOWN")?),
            },
            None if word.eq_ignore_ascii_case("ASAP") => is_asap = true,
            None => lists.push(word.as_str()),
        }
    }
    if lists.is_empty() {
        return Err(Exit::bad_input("reboot needs a hostlist, or ALL"));
    }
    let client = client(None)?;
    let nodes = match lists[..] {
        ["ALL"] => hostlist::compress(client.nodes().await?.value.iter().map(|node| &node.name)),
        _ => lists.join(","),
    };
    if !is_asap {
        warn("every reboot is ASAP: the nodes take no new work from now on");
    }
    if next_state == Some("DOWN") {
        client.control_nodes(&nodes, NodeAction::Drain, reason).await?;
    }
    let action = if next_state == Some("RESUME") { NodeAction::RebootAndResume } else { NodeAction::Reboot };
    Ok(client.control_nodes(&nodes, action, reason).await?)
}
