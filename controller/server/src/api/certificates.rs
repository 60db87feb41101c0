//! Enrolling hosts, and listing and revoking their certificates.

use rackem_proto::api as pb;
use rackem_state::command::{Action, Enrol, RevokeCertificates};
use rackem_state::{Certificate, Digest, Host, HostKind, NodeName, State};
use rackem_text::excerpt;
use rackem_topology::hostlist;
use rcgen::PublicKeyData;
use tonic::Status;

use super::{Context, bad_page_token, page_size, views};
use crate::auth::hosts;
use crate::controller::Reading;
use rackem_setup::pki;

const PAGE_CERTIFICATES: usize = 5_000;

pub fn role(kind: HostKind) -> pb::HostRole {
    match kind {
        HostKind::Node => pb::HostRole::Node,
        HostKind::Login => pb::HostRole::Login,
    }
}

pub async fn enrol(context: Context, request: pb::EnrolRequest) -> Result<pb::EnrolResponse, Status> {
    let (controller, state) = (&context.controller, context.controller.state());
    let invited = context.token.and_then(|hash| Some((hash, state.token(&hash)?.invitation.as_ref()?.kind)));
    let (token, kind) =
        invited.ok_or_else(|| Status::permission_denied("this needs a token from `rackem cluster join-token`"))?;
    let name = request.name.parse::<NodeName>().map_err(|error| Status::invalid_argument(error.0))?;
    // As the certificate will spell it.
    let public_key = pki::read_public_key(&request.public_key).map(|key| key.subject_public_key_info());
    let public_key = public_key.map_err(|error| Status::invalid_argument(error.to_string()))?;
    let (host, expires_at) = (Host { kind, name }, hosts::expiry(controller));
    let certificate = controller.authority()?.certify(&host, &public_key, expires_at);
    let certificate = certificate.map_err(|error| Status::internal(format!("{error:#}")))?;
    let enrol = Enrol { token, host: host.clone(), key: Digest::of(&public_key), expires_at };
    controller.call(context.caller.clone(), None, |_| Ok(Action::Enrol(enrol))).await?;
    tracing::info!(%host, "enrolled");
    Ok(pb::EnrolResponse { certificate, endpoints: controller.endpoints() })
}

fn view(known: &Certificate) -> pb::Certificate {
    pb::Certificate {
        name: known.host.name.to_string(),
        role: role(known.host.kind).into(),
        key_sha256: known.key.map(|key| key.to_string()).unwrap_or_default(),
        enrolled_at: Some(views::timestamp(known.enrolled_at)),
        expires_at: known.expires_at.map(views::timestamp),
        revoked_at: known.revoked_at.map(views::timestamp),
    }
}

pub async fn list(
    context: Context,
    request: pb::ListCertificatesRequest,
) -> Result<pb::ListCertificatesResponse, Status> {
    context.require_operator()?;
    let after = match request.page_token.split_once(' ') {
        None if request.page_token.is_empty() => None,
        Some(("Node", name)) => Some(Host { kind: HostKind::Node, name: name.parse().map_err(bad_page_token)? }),
        Some(("Login", name)) => Some(Host { kind: HostKind::Login, name: name.parse().map_err(bad_page_token)? }),
        _ => return Err(bad_page_token(())),
    };
    let Reading { state, stale } = context.read().await?;
    let size = page_size(request.page_size, PAGE_CERTIFICATES);
    let page: Vec<_> =
        state.certificates().skip_while(|known| Some(&known.host) <= after.as_ref()).take(size).collect();
    let next_page_token = page.get(size - 1).map(|last| format!("{:?} {}", last.host.kind, last.host.name));
    let (certificates, next_page_token) = (page.into_iter().map(view).collect(), next_page_token.unwrap_or_default());
    Ok(pb::ListCertificatesResponse { certificates, next_page_token, stale })
}

pub async fn revoke(
    context: Context,
    request: pb::RevokeCertificatesRequest,
) -> Result<pb::RevokeCertificatesResponse, Status> {
    context.require_operator()?;
    let names =
        crate::views::topology::hosts(&context.controller.state(), &request.hosts).map_err(Status::invalid_argument)?;
    if names.is_empty() {
        return Err(Status::invalid_argument("the hostlist names no host"));
    }
    let key = context.key(&request.request_id, "RevokeCertificates", &request)?;
    let decide = |state: &State| {
        let is_known = |host: &Host| {
            state.certificate(host).is_some() || (host.kind == HostKind::Node && state.node(&host.name).is_some())
        };
        let known = |name: &NodeName| {
            [HostKind::Node, HostKind::Login].map(|kind| Host { kind, name: name.clone() }).into_iter().filter(is_known)
        };
        let unseen: Vec<_> = names.iter().filter(|name| known(name).next().is_none()).collect();
        if !unseen.is_empty() && !request.unseen {
            return Err(Status::not_found(format!(
                "no node or login host is called {}; give --unseen for a node's folder that has never been used",
                excerpt(&hostlist::compress(unseen), 200)
            )));
        }
        let unseen = unseen.into_iter().map(|name| Host { kind: HostKind::Node, name: name.clone() });
        Ok(Action::RevokeCertificates(RevokeCertificates {
            hosts: names.iter().flat_map(known).chain(unseen).collect(),
        }))
    };
    context.controller.call(context.caller.clone(), key, decide).await?;
    tracing::info!(hosts = hostlist::compress(&names), user = context.caller.user, "certificates revoked");
    Ok(pb::RevokeCertificatesResponse {})
}
