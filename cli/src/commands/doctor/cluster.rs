//! Asks the controllers for all that the cluster's checks judge.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use rackem_client::api::GetClusterResponse;
use rackem_client::{Client, Code, Config, Error};
use rackem_proto::dial::Dialer;
use rackem_text::Span;

use super::report::Report;
use super::{certificates, controllers, nodes, reach};
use rackem_console::exit::Outcome;

/// Hashes compare only at one log index, and a busy cluster is seldom all at one.
const LOOKS: usize = 5;
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

pub async fn check(report: &mut Report, file: &Path, patience: Span) -> Outcome {
    report.turn_to("cluster");
    let opened = Config::load(file).and_then(|config| Ok((config.endpoints.clone(), Client::new(config)?)));
    let (endpoints, client) = match opened {
        Ok((endpoints, client)) => (endpoints, client.with_patience(patience.into())),
        Err(error) => {
            report.fail("client-file", error, "correct it, or get a new one with `rackem login`");
            return Ok(());
        }
    };
    report.ok("client-file", file.display());
    let is_trusted = certificates::check_authority(report, client.ca());
    if !is_trusted || !reach::check(report, &reach::ask_all(&Dialer::new(client.ca()), &endpoints).await) {
        return Ok(());
    }
    match ask(report, &client).await {
        Err(error @ Error::Refused { code: Code::Unauthenticated | Code::PermissionDenied, .. }) => report.fail(
            "token",
            error,
            "get a new one with `rackem login`, or from an operator's `rackem token create`",
        ),
        Err(error) => report.fail("quorum", error, "start a majority of the controllers, and read their logs"),
        Ok(()) => {}
    }
    Ok(())
}

async fn ask(report: &mut Report, client: &Client) -> Result<(), Error> {
    let mut looks = vec![client.cluster().await?.value];
    let is_level = |status: &GetClusterResponse| {
        status.stale || BTreeSet::from_iter(status.controllers.iter().filter_map(|one| one.applied)).len() <= 1
    };
    while looks.len() < LOOKS && !looks.iter().any(is_level) {
        tokio::time::sleep(BETWEEN_LOOKS).await;
        looks.push(client.cluster().await?.value);
    }
    controllers::check(report, &looks);
    if let Some(ca) = looks.last().and_then(|status| status.ca.as_ref()) {
        certificates::check_rotation(report, client, ca);
    }
    if looks.last().is_some_and(|status| status.stale) {
        report.skip("nodes", "without a quorum, nothing that is known of them is current");
        return Ok(());
    }
    let (all, topology, history) = tokio::try_join!(client.nodes(), client.topology(), client.topology_history(None))?;
    nodes::check(report, &all.value);
    nodes::check_topology(report, &all.value, &topology.value, history.value.overridden);
    nodes::check_discovery(report, &history.value);
    Ok(())
}
