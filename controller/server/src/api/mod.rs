//! The client API. Each call is one line here and a function in the module for its subject.

mod audit;
mod budgets;
mod ca_rotation;
mod certificates;
mod cluster;
mod discovery;
mod environment;
mod events;
mod filter;
mod gates;
mod group_checks;
mod jobs;
mod members;
mod nodes;
mod oidc;
mod output;
mod passes;
mod people;
mod report;
mod reservations;
mod steps;
mod submit;
mod summaries;
mod tokens;
mod topology;
mod update;
mod usage;

use std::sync::Arc;

use futures_util::stream::BoxStream;
use prost::Message;
use rackem_proto::api::scheduler_server::Scheduler;
use rackem_proto::api::*;
use rackem_state::{AttemptId, Caller, Digest, RequestKey, limits};
use tonic::{Request, Response, Status};

use crate::auth::attempt_tokens::Scope;
use crate::auth::pass::Pass;
use crate::controller::{Controller, Reading};
use crate::layers::{GivenUp, authenticate};
use crate::views;

pub use self::events::Followers;
pub use self::steps::{Callers, end_abandoned};

pub struct Api(pub Arc<Controller>);

/// One call, and who makes it.
struct Context {
    controller: Arc<Controller>,
    caller: Caller,
    /// Set if the token is an attempt's own.
    scope: Option<AttemptId>,
    /// Of any other token.
    token: Option<Digest>,
    /// Set if the call carries one in place of that token.
    pass: Option<Pass>,
    given_up: bool,
}

impl Context {
    async fn read(&self) -> Result<Reading, Status> {
        self.controller.read(self.given_up).await
    }

    fn require_operator(&self) -> Result<(), Status> {
        if self.caller.is_operator() { Ok(()) } else { Err(Status::permission_denied("only an operator may do this")) }
    }

    /// For a use of a call that the web page does not make.
    fn refuse_pass(&self) -> Result<(), Status> {
        if self.pass.is_some() { Err(Status::permission_denied(authenticate::OF_THE_PAGE)) } else { Ok(()) }
    }

    /// Refuses the token of another job.
    fn require_scope(&self, job: u64) -> Result<(), Status> {
        match self.scope {
            Some(scope) if scope.job.0 != job => Err(Status::permission_denied(authenticate::OF_A_JOB)),
            _ => Ok(()),
        }
    }

    /// Refuses the token of another job, and that of an array's first task for the other tasks.
    fn require_reach(&self, job: u64, whole_array: bool) -> Result<(), Status> {
        let has_others = || self.controller.state().tasks(rackem_state::JobId(job)).nth(1).is_some();
        match self.scope.is_some() && whole_array && has_others() {
            true => Err(Status::permission_denied(authenticate::OF_A_JOB)),
            false => self.require_scope(job),
        }
    }

    /// Whether the caller may see and change all of the job.
    fn owns(&self, job: &rackem_state::Job) -> bool {
        self.caller.acts_for(&job.user) && self.require_scope(job.id.0).is_ok()
    }

    fn reader(&self, job: &rackem_state::Job) -> views::Reader {
        match (self.owns(job), self.caller.is_operator()) {
            (false, _) => views::Reader::Stranger,
            (true, false) => views::Reader::Owner,
            (true, true) => views::Reader::Operator,
        }
    }

    /// `body` is all of the request that a retry must repeat.
    fn key(&self, request_id: &str, method: &str, body: &impl Message) -> Result<Option<RequestKey>, Status> {
        if request_id.len() > limits::NAME_BYTES {
            return Err(Status::invalid_argument(format!(
                "a request id can have at most {} bytes",
                limits::NAME_BYTES
            )));
        }
        let body = [method.as_bytes(), b"\0", &body.encode_to_vec()].concat();
        Ok((!request_id.is_empty()).then(|| RequestKey::new(&self.caller.user, request_id, &body)))
    }
}

fn page_size(asked: u32, limit: usize) -> usize {
    if asked == 0 { limit } else { limit.min(asked as usize) }
}

fn bad_page_token<E>(_: E) -> Status {
    Status::invalid_argument("the page token is not one that this call gave out")
}

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

impl Api {
    async fn answer<R, T, F>(&self, request: Request<R>, handler: impl FnOnce(Context, R) -> F) -> Answer<T>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let (_, mut extensions, message) = request.into_parts();
        let caller = extensions.remove().ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
        let (scope, given_up) = (extensions.get().map(|Scope(id)| *id), extensions.get::<GivenUp>().is_some());
        let token = extensions.get().map(|authenticate::Bearer(hash)| *hash);
        let pass = extensions.get::<Pass>().copied();
        let context = Context { controller: self.0.clone(), caller, scope, token, pass, given_up };
        handler(context, message).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl Scheduler for Api {
    type WatchJobStream = Answers<WatchJobResponse>;
    type ReadOutputStream = Answers<ReadOutputResponse>;
    type BackupStream = Answers<BackupResponse>;
    type RunStepStream = Answers<RunStepResponse>;
    type ForwardPortStream = Answers<ForwardPortResponse>;
    type WatchEventsStream = Answers<WatchEventsResponse>;

    async fn submit(&self, request: Request<SubmitRequest>) -> Answer<SubmitResponse> {
        self.answer(request, submit::submit).await
    }

    async fn check_job(&self, request: Request<CheckJobRequest>) -> Answer<CheckJobResponse> {
        self.answer(request, submit::check).await
    }

    async fn get_script(&self, request: Request<GetScriptRequest>) -> Answer<GetScriptResponse> {
        self.answer(request, jobs::script).await
    }

    async fn list_steps(&self, request: Request<ListStepsRequest>) -> Answer<ListStepsResponse> {
        self.answer(request, steps::list).await
    }

    async fn control_job(&self, request: Request<ControlJobRequest>) -> Answer<ControlJobResponse> {
        self.answer(request, jobs::control).await
    }

    async fn update_job(&self, request: Request<UpdateJobRequest>) -> Answer<UpdateJobResponse> {
        self.answer(request, update::update).await
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Answer<GetJobResponse> {
        self.answer(request, jobs::get).await
    }

    async fn get_job_usage(&self, request: Request<GetJobUsageRequest>) -> Answer<GetJobUsageResponse> {
        self.answer(request, usage::get).await
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Answer<ListJobsResponse> {
        self.answer(request, jobs::list).await
    }

    async fn list_job_summaries(&self, request: Request<ListJobSummariesRequest>) -> Answer<ListJobSummariesResponse> {
        self.answer(request, summaries::list).await
    }

    async fn watch_job(&self, request: Request<WatchJobRequest>) -> Answer<Self::WatchJobStream> {
        self.answer(request, jobs::watch).await
    }

    async fn signal_job(&self, request: Request<SignalJobRequest>) -> Answer<SignalJobResponse> {
        self.answer(request, steps::signal).await
    }

    async fn run_step(&self, request: Request<tonic::Streaming<RunStepRequest>>) -> Answer<Self::RunStepStream> {
        self.answer(request, steps::run).await
    }

    async fn forward_port(
        &self,
        request: Request<tonic::Streaming<ForwardPortRequest>>,
    ) -> Answer<Self::ForwardPortStream> {
        self.answer(request, steps::forward_port).await
    }

    async fn read_output(&self, request: Request<ReadOutputRequest>) -> Answer<Self::ReadOutputStream> {
        self.answer(request, output::read).await
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Answer<ListNodesResponse> {
        self.answer(request, nodes::list).await
    }

    async fn list_partitions(&self, request: Request<ListPartitionsRequest>) -> Answer<ListPartitionsResponse> {
        self.answer(request, nodes::partitions).await
    }

    async fn control_nodes(&self, request: Request<ControlNodesRequest>) -> Answer<ControlNodesResponse> {
        self.answer(request, nodes::control).await
    }

    async fn check_nodes(&self, request: Request<CheckNodesRequest>) -> Answer<CheckNodesResponse> {
        self.answer(request, group_checks::begin).await
    }

    async fn get_node_check(&self, request: Request<GetNodeCheckRequest>) -> Answer<GetNodeCheckResponse> {
        self.answer(request, group_checks::get).await
    }

    async fn get_why(&self, request: Request<GetWhyRequest>) -> Answer<GetWhyResponse> {
        self.answer(request, jobs::why).await
    }

    async fn get_capacity(&self, request: Request<GetCapacityRequest>) -> Answer<GetCapacityResponse> {
        self.answer(request, topology::capacity).await
    }

    async fn get_report(&self, request: Request<GetReportRequest>) -> Answer<GetReportResponse> {
        self.answer(request, report::get).await
    }

    async fn get_topology(&self, request: Request<GetTopologyRequest>) -> Answer<GetTopologyResponse> {
        self.answer(request, topology::get).await
    }

    async fn apply_topology(&self, request: Request<ApplyTopologyRequest>) -> Answer<ApplyTopologyResponse> {
        self.answer(request, topology::apply).await
    }

    async fn get_topology_history(
        &self,
        request: Request<GetTopologyHistoryRequest>,
    ) -> Answer<GetTopologyHistoryResponse> {
        self.answer(request, discovery::history).await
    }

    async fn get_topology_model(&self, request: Request<GetTopologyModelRequest>) -> Answer<GetTopologyModelResponse> {
        self.answer(request, discovery::model).await
    }

    async fn refresh_topology(&self, request: Request<RefreshTopologyRequest>) -> Answer<RefreshTopologyResponse> {
        self.answer(request, discovery::refresh).await
    }

    async fn list_budgets(&self, request: Request<ListBudgetsRequest>) -> Answer<ListBudgetsResponse> {
        self.answer(request, budgets::list).await
    }

    async fn set_shares(&self, request: Request<SetSharesRequest>) -> Answer<SetSharesResponse> {
        self.answer(request, budgets::set_shares).await
    }

    async fn create_reservation(
        &self,
        request: Request<CreateReservationRequest>,
    ) -> Answer<CreateReservationResponse> {
        self.answer(request, reservations::create).await
    }

    async fn list_reservations(&self, request: Request<ListReservationsRequest>) -> Answer<ListReservationsResponse> {
        self.answer(request, reservations::list).await
    }

    async fn delete_reservation(
        &self,
        request: Request<DeleteReservationRequest>,
    ) -> Answer<DeleteReservationResponse> {
        self.answer(request, reservations::delete).await
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Answer<ListAuditResponse> {
        self.answer(request, audit::list).await
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Answer<Self::WatchEventsStream> {
        self.answer(request, events::watch).await
    }

    async fn get_cluster(&self, request: Request<GetClusterRequest>) -> Answer<GetClusterResponse> {
        self.answer(request, cluster::status).await
    }

    async fn probe_leader(&self, request: Request<ProbeLeaderRequest>) -> Answer<ProbeLeaderResponse> {
        self.answer(request, cluster::probe_leader).await
    }

    async fn add_controller(&self, request: Request<AddControllerRequest>) -> Answer<AddControllerResponse> {
        self.answer(request, members::add).await
    }

    async fn remove_controller(&self, request: Request<RemoveControllerRequest>) -> Answer<RemoveControllerResponse> {
        self.answer(request, members::remove).await
    }

    async fn transfer_leadership(
        &self,
        request: Request<TransferLeadershipRequest>,
    ) -> Answer<TransferLeadershipResponse> {
        self.answer(request, members::transfer).await
    }

    async fn rotate_ca(&self, request: Request<RotateCaRequest>) -> Answer<RotateCaResponse> {
        self.answer(request, ca_rotation::rotate).await
    }

    async fn backup(&self, request: Request<BackupRequest>) -> Answer<Self::BackupStream> {
        self.answer(request, members::backup).await
    }

    async fn get_config(&self, request: Request<GetConfigRequest>) -> Answer<GetConfigResponse> {
        self.answer(request, cluster::config).await
    }

    async fn apply_config(&self, request: Request<ApplyConfigRequest>) -> Answer<ApplyConfigResponse> {
        self.answer(request, cluster::apply_config).await
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Answer<CreateTokenResponse> {
        self.answer(request, tokens::create).await
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Answer<ListTokensResponse> {
        self.answer(request, tokens::list).await
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Answer<RevokeTokenResponse> {
        self.answer(request, tokens::revoke).await
    }

    async fn begin_oidc_login(&self, request: Request<BeginOidcLoginRequest>) -> Answer<BeginOidcLoginResponse> {
        oidc::begin(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn finish_oidc_login(&self, request: Request<FinishOidcLoginRequest>) -> Answer<FinishOidcLoginResponse> {
        oidc::finish(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn set_user_disabled(&self, request: Request<SetUserDisabledRequest>) -> Answer<SetUserDisabledResponse> {
        self.answer(request, people::set_disabled).await
    }

    async fn list_disabled_users(
        &self,
        request: Request<ListDisabledUsersRequest>,
    ) -> Answer<ListDisabledUsersResponse> {
        self.answer(request, people::list_disabled).await
    }

    async fn get_caller(&self, request: Request<GetCallerRequest>) -> Answer<GetCallerResponse> {
        self.answer(request, tokens::caller).await
    }

    async fn get_web_pass(&self, request: Request<GetWebPassRequest>) -> Answer<GetWebPassResponse> {
        let headers = request.metadata().clone().into_headers();
        let secret = authenticate::token(&headers)?;
        self.answer(request, |context, request| passes::issue(context, request, secret)).await
    }

    async fn end_web_session(&self, request: Request<EndWebSessionRequest>) -> Answer<EndWebSessionResponse> {
        self.answer(request, passes::end_session).await
    }

    async fn enrol(&self, request: Request<EnrolRequest>) -> Answer<EnrolResponse> {
        self.answer(request, certificates::enrol).await
    }

    async fn list_certificates(&self, request: Request<ListCertificatesRequest>) -> Answer<ListCertificatesResponse> {
        self.answer(request, certificates::list).await
    }

    async fn revoke_certificates(
        &self,
        request: Request<RevokeCertificatesRequest>,
    ) -> Answer<RevokeCertificatesResponse> {
        self.answer(request, certificates::revoke).await
    }
}

/// For work on a forecast. It grows with the cluster or the queue, so only a few calls do it at a time, off the threads
/// that serve the rest. A panic in it would end one leader after another as the caller tried again, so it fails the call.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    static AT_ONCE: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(4);
    let permit = AT_ONCE.acquire().await.map_err(|error| Status::internal(error.to_string()))?;
    let done = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        rackem_scheduler::guarded(work)
    });
    done.await.map_err(|error| error.to_string()).flatten().map_err(Status::internal)
}
