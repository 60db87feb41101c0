//! Keeps hosts' certificates fresh, and lets login hosts vouch for their users.

use std::sync::Arc;

use rackem_proto::node as pb;
use rackem_proto::node::hosts_server::Hosts;
use rackem_state::command::{Action, ConfirmCa, Recertify, Vouch};
use rackem_state::{Caller, Command, Digest, Host, HostKind, Role, Span, State, Time};
use tonic::{Request, Response, Status};

use super::unix_groups::{self, Source};
use crate::controller::{Controller, refused};
use crate::layers::limit::Payer;
use rackem_setup::pki::{Claims, Holder};

const LONGEST_PAUSE: Span = Span::minutes(60);

pub struct HostsService(pub Arc<Controller>);

/// The host that makes a call, which the layers have checked.
#[derive(Debug, Clone)]
pub struct Speaker {
    pub host: Host,
    pub claims: Claims,
}

impl Speaker {
    pub fn of<T>(request: &Request<T>) -> Result<Speaker, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("a host's certificate is needed"))
    }

    async fn record(&self, controller: &Controller, expires_at: Time) -> Result<(), Status> {
        let (office, host) = (controller.office()?, self.host.clone());
        let command = Command::Recertify(Recertify { host, key: self.claims.key(), expires_at });
        office.proposer.propose(&command).await?.map_err(refused)?;
        Ok(())
    }

    /// Logs that the host has caught up with a rotation, if its `ca.pem` has this hash and that is the newest CA's.
    async fn confirm_ca(&self, controller: &Controller, ca_sha256: &[u8]) -> Result<(), Status> {
        let state = controller.state();
        if !is_behind(&state, &self.host) {
            return Ok(());
        }
        if Digest::of(controller.keyring(&state)?.issuing().certificate.as_bytes()).0 == ca_sha256 {
            let command = Command::ConfirmCa(ConfirmCa { host: self.host.clone(), generation: state.issuing_ca() });
            controller.office()?.proposer.propose(&command).await?.map_err(refused)?;
        }
        Ok(())
    }

    fn into_directory(self) -> Result<Source, Status> {
        match self.host.kind {
            HostKind::Login => Ok(Source::LoginHost(self.host.name)),
            HostKind::Node => Err(Status::permission_denied("only a login host may say who is in a Unix group")),
        }
    }

    /// Ties the name to this key, if `cluster init` made its certificate and it has not been seen before.
    pub async fn pin(&self, controller: &Controller) -> Result<(), Status> {
        match controller.state().certificate(&self.host) {
            Some(_) => Ok(()),
            None => self.record(controller, self.claims.expires_at).await,
        }
    }
}

/// Whether the host may still trust an earlier CA.
pub fn is_behind(state: &State, host: &Host) -> bool {
    state.certificate(host).is_some_and(|known| state.is_behind(known))
}

/// When the host's certificate ends, if the state has this very key for it and it has not ended yet.
fn recorded_expiry(state: &State, host: &Host, key: Digest, now: Time) -> Result<Time, Status> {
    let known = state.certificate(host).filter(|known| known.key == Some(key) && known.revoked_at.is_none());
    known.and_then(|known| known.expires_at).filter(|end| now < *end).ok_or_else(|| {
        Status::permission_denied(format!(
            "this key of {host} is unknown, revoked or expired; run `rackem enrol` there, with a token from \
             `rackem cluster join-token --replace`"
        ))
    })
}

/// Certificates count whole seconds.
pub fn expiry(controller: &Controller) -> Time {
    Time((controller.now() + controller.state().config().access.certificate_lifetime).0 / 1_000 * 1_000)
}

#[tonic::async_trait]
impl Hosts for HostsService {
    async fn renew(&self, request: Request<pb::RenewRequest>) -> Result<Response<pb::RenewResponse>, Status> {
        let (controller, speaker) = (&self.0, Speaker::of(&request)?);
        let lifetime = controller.office().map(|_| controller.state().config().access.certificate_lifetime)?;
        let mut certificate = None;
        if speaker.claims.is_due(controller.now(), lifetime) {
            let expires_at = expiry(controller);
            let renewed = controller.authority()?.renew(&speaker.claims, expires_at);
            certificate = Some(renewed.map_err(|error| Status::internal(format!("{error:#}")))?);
            speaker.record(controller, expires_at).await?;
        }
        speaker.confirm_ca(controller, &request.get_ref().ca_sha256).await?;
        let ask_again_ms = (lifetime.0 / 20).min(LONGEST_PAUSE.0);
        Ok(Response::new(pb::RenewResponse { certificate, ask_again_ms, endpoints: controller.endpoints() }))
    }

    async fn reissue(&self, request: Request<pb::ReissueRequest>) -> Result<Response<pb::ReissueResponse>, Status> {
        let (controller, present) = (&self.0, request.into_inner().certificate);
        // Who signed it does not matter. It only names a host and a key.
        let Some(Claims { holder: Some(Holder::Host(host)), public_key, .. }) = Claims::from_pem(&present) else {
            return Err(Status::invalid_argument("this is not the certificate of a node or a login host"));
        };
        let (key, now) = (Digest::of(&public_key), controller.office()?.clock.now());
        recorded_expiry(&controller.state(), &host, key, now)?;
        // A deposed leader could send the host back to an earlier CA.
        let state = controller.confirmed().await?;
        let expires_at = recorded_expiry(&state, &host, key, now)?;
        let authority = controller.keyring(&state)?.issuing().clone();
        let certificate = (!authority.has_issued(&present)).then(|| authority.certify(&host, &public_key, expires_at));
        let certificate = certificate.transpose().map_err(|error| Status::internal(format!("{error:#}")))?;
        Ok(Response::new(pb::ReissueResponse { ca: authority.certificate.clone(), certificate }))
    }

    async fn vouch(&self, request: Request<pb::VouchRequest>) -> Result<Response<pb::VouchResponse>, Status> {
        let (controller, Speaker { host, claims }) = (&self.0, Speaker::of(&request)?);
        if host.kind != HostKind::Login {
            return Err(Status::permission_denied("only a host that was enrolled with `--role login` may vouch"));
        }
        let pb::VouchRequest { user, sha256 } = request.into_inner();
        let hash = Digest(sha256[..].try_into().map_err(|_| Status::invalid_argument("a SHA-256 has 32 bytes"))?);
        Caller::check_user(&user).map_err(Status::invalid_argument)?;
        let caller = Caller { user, role: Role::User };
        controller.office()?;
        let _open = controller.limiter.admit(&controller.state(), &caller, Payer::Logins, "Vouch")?;
        let decide = |state: &State| {
            let lifetime = state.config().access.login_lifetime;
            Ok(Action::Vouch(Vouch { host: host.name, key: claims.key(), hash, lifetime }))
        };
        controller.call(caller, None, decide).await?;
        unix_groups::catch_up(controller).await;
        Ok(Response::new(pb::VouchResponse { endpoints: controller.endpoints() }))
    }

    async fn await_group_question(
        &self,
        request: Request<pb::AwaitGroupQuestionRequest>,
    ) -> Result<Response<pb::AwaitGroupQuestionResponse>, Status> {
        let speaker = Speaker::of(&request)?;
        let (host, source) = (speaker.host.clone(), speaker.into_directory()?);
        self.0.office()?;
        let question = unix_groups::await_question(&self.0, &source).await;
        Ok(Response::new(pb::AwaitGroupQuestionResponse { question, is_behind: is_behind(&self.0.state(), &host) }))
    }

    async fn report_groups(
        &self,
        request: Request<pb::ReportGroupsRequest>,
    ) -> Result<Response<pb::ReportGroupsResponse>, Status> {
        let source = Speaker::of(&request)?.into_directory()?;
        unix_groups::record(&self.0, source, request.into_inner()).await?;
        Ok(Response::new(pb::ReportGroupsResponse {}))
    }
}
