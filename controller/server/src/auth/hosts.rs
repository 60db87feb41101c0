//! Keeps certificates fresh, a controller's own among them, and lets login hosts vouch for their users.

use std::sync::Arc;
use std::time::Duration;

use rackem_disk::Survive;
use rackem_proto::node as pb;
use rackem_proto::node::hosts_server::Hosts;
use rackem_state::command::{Action, Recertify, Vouch};
use rackem_state::{Caller, Command, Digest, Host, HostKind, Role, Span, Time};
use tonic::{Request, Response, Status};

use super::unix_groups::{self, Source};
use crate::controller::{Controller, refused};
use crate::layers::limit::Payer;
use crate::ports::tls::Shown;
use rackem_setup::pki::{Claims, Credentials};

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
        let ask_again_ms = (lifetime.0 / 20).min(LONGEST_PAUSE.0);
        Ok(Response::new(pb::RenewResponse { certificate, ask_again_ms, endpoints: controller.endpoints() }))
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
        let decide = |state: &rackem_state::State| {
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
        let source = Speaker::of(&request)?.into_directory()?;
        self.0.office()?;
        let question = unix_groups::await_question(&self.0, &source).await;
        Ok(Response::new(pb::AwaitGroupQuestionResponse { question }))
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

/// A controller has the CA's key, so it needs no leader for this, even when its certificate has expired.
pub async fn renew_own(controller: Arc<Controller>, mut own: Credentials, shown: Arc<Shown>) {
    loop {
        let lifetime = controller.state().config().access.certificate_lifetime;
        let due = Claims::from_pem(&own.certificate).filter(|claims| claims.is_due(controller.now(), lifetime));
        let renewed = due.map(|claims| {
            tokio::task::block_in_place(|| {
                let authority = controller.authority().map_err(|status| anyhow::anyhow!("{}", status.message()))?;
                let certificate = authority.renew(&claims, expiry(&controller))?.into_bytes();
                rackem_disk::replace(&controller.folder().join("cert.pem"), Survive::PowerCut, &certificate)?;
                shown.replace(&certificate, &own.key)?;
                own.certificate = certificate;
                controller.peers.dial_with(own.dialer());
                anyhow::Ok(())
            })
        });
        match renewed {
            None => {}
            Some(Ok(())) => tracing::info!("certificate renewed"),
            Some(Err(error)) => {
                tracing::error!("cannot renew this controller's certificate: {error:#}");
                tokio::time::sleep(Duration::from_secs(60)).await;
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
