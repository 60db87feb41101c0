//! The calls that have one answer.

use tonic::{Request, Response, Status};

use crate::api::*;
use crate::connection::Stub;
use crate::{Client, Error, Submission};

/// The answer to a read.
#[derive(Debug, Clone, PartialEq)]
pub struct Read<T> {
    /// What was asked for.
    pub value: T,
    /// No controller had a quorum, so one answered from its own copy, which may be behind.
    pub stale: bool,
}

/// Which jobs [`Client::jobs`] lists. The default is everyone's unfinished jobs.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct JobFilter {
    /// Finished jobs too.
    pub all: bool,
    /// Only this user's.
    pub user: Option<String>,
    /// Only the tasks of the array with this id; or, if it is no array's, only that job.
    pub array: Option<u64>,
    /// Leaves out the jobs that finished before this.
    pub ended_after: Option<std::time::SystemTime>,
    /// Each job whose attempt has ended comes with its `steps`.
    pub steps: bool,
}

/// What is left of a listing of jobs.
pub struct JobPages {
    client: Client,
    /// For the next page, if there is one.
    request: Option<ListJobsRequest>,
}

/// Names one of the stub's methods, in the form that the retry loop takes.
macro_rules! rpc {
    ($method:ident) => {
        |mut stub: Stub, request| async move { stub.$method(request).await }
    };
}
pub(crate) use rpc;

impl JobPages {
    /// `None` after the last page. An earlier one may be empty. After an error, this can be called again.
    pub async fn next(&mut self) -> Result<Option<Read<Vec<Job>>>, Error> {
        let Some(request) = self.request.clone() else { return Ok(None) };
        let page = self.client.read(request.clone(), rpc!(list_jobs), |page| page.stale).await?;
        let page_token = page.next_page_token;
        self.request = (!page_token.is_empty()).then_some(ListJobsRequest { page_token, ..request });
        Ok(Some(Read { value: page.jobs, stale: page.stale }))
    }
}

impl Client {
    /// Takes a stale answer only if no other controller has a better one.
    pub(crate) async fn read<M: Clone, R, F>(
        &self,
        message: M,
        rpc: impl Fn(Stub, Request<M>) -> F,
        is_stale: fn(&R) -> bool,
    ) -> Result<R, Error>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let mut answer = self.call(message.clone(), &rpc).await?;
        for _ in 0..self.controllers().await / 2 {
            if is_stale(&answer) {
                self.move_on().await;
                answer = self.with_patience(Default::default()).call(message.clone(), &rpc).await.unwrap_or(answer);
            }
        }
        Ok(answer)
    }

    /// Joins pages. `page` gives, for a page token, the items and the next token.
    pub(crate) async fn pages<T, F>(page: impl Fn(String) -> F) -> Result<Read<Vec<T>>, Error>
    where
        F: Future<Output = Result<(Vec<T>, String, bool), Error>>,
    {
        let (mut all, mut token) = (Read { value: Vec::new(), stale: false }, String::new());
        loop {
            let (items, next, stale) = page(token).await?;
            all.value.extend(items);
            all.stale |= stale;
            if next.is_empty() {
                return Ok(all);
            }
            token = next;
        }
    }

    /// Queues a gang. Once this returns, the job survives any crash of a minority of the controllers, or a power cut of all.
    pub async fn submit(&self, submission: Submission) -> Result<SubmitResponse, Error> {
        let Submission { spec, environment, held } = submission;
        let checked = self.check_level(&spec, &environment).await;
        let mut warnings = checked.map_err(|error| error.of_change(self.choose_request_id()))?;
        let message = |request_id| SubmitRequest { request_id, spec: Some(spec), environment: Some(environment), held };
        let mut answer = self.change(message, rpc!(submit)).await?;
        // A controller that knows those options has said the same.
        warnings.retain(|warning| !answer.warnings.contains(warning));
        answer.warnings.extend(warnings);
        Ok(answer)
    }

    /// Refuses or warns as [`Client::submit`] would, and says when the job could start. It queues nothing.
    pub async fn check(&self, submission: &Submission) -> Result<Read<CheckJobResponse>, Error> {
        self.check_level(&submission.spec, &submission.environment).await?;
        let request = CheckJobRequest { spec: Some(submission.spec.clone()) };
        let answer = self.read(request, rpc!(check_job), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// Cancels, holds, releases or requeues a job. It does not wait for tasks to stop.
    pub async fn control_job(&self, job_id: u64, action: JobAction) -> Result<(), Error> {
        let message = |request_id| ControlJobRequest { request_id, job_id, action: action.into(), whole_array: false };
        self.change(message, rpc!(control_job)).await.map(drop)
    }

    /// [`Client::control_job`], for all the tasks of the array with this id if it is an array's.
    pub async fn control_array(&self, job_id: u64, action: JobAction) -> Result<(), Error> {
        let message = |request_id| ControlJobRequest { request_id, job_id, action: action.into(), whole_array: true };
        self.change(message, rpc!(control_job)).await.map(drop)
    }

    /// Changes what a job asks for, and gives any warnings. The request's own `request_id` is replaced by this client's.
    pub async fn update_job(&self, request: UpdateJobRequest) -> Result<Vec<String>, Error> {
        Ok(self.change(|request_id| UpdateJobRequest { request_id, ..request }, rpc!(update_job)).await?.warnings)
    }

    /// Signals a running job's tasks. The request's own `request_id` is replaced by this client's.
    pub async fn signal_job(&self, request: SignalJobRequest) -> Result<SignalJobResponse, Error> {
        self.change(|request_id| SignalJobRequest { request_id, ..request }, rpc!(signal_job)).await
    }

    /// [`Client::control_job`] with [`JobAction::Cancel`].
    pub async fn cancel(&self, job_id: u64) -> Result<(), Error> {
        self.control_job(job_id, JobAction::Cancel).await
    }

    /// One job, finished or not.
    pub async fn job(&self, job_id: u64) -> Result<Read<Job>, Error> {
        let answer = self.read(GetJobRequest { job_id }, rpc!(get_job), |answer| answer.stale).await?;
        Ok(Read { value: answer.job.unwrap_or_default(), stale: answer.stale })
    }

    /// What a job uses now and has used: in all, on each node, and over time.
    pub async fn usage(&self, job_id: u64) -> Result<Read<GetJobUsageResponse>, Error> {
        let answer = self.read(GetJobUsageRequest { job_id }, rpc!(get_job_usage), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// The steps of a job's current or last attempt.
    pub async fn steps(&self, job_id: u64) -> Result<Read<Vec<StepRecord>>, Error> {
        let answer = self.read(ListStepsRequest { job_id }, rpc!(list_steps), |answer| answer.stale).await?;
        Ok(Read { value: answer.steps, stale: answer.stale })
    }

    /// A batch job's script. For its owner and operators.
    pub async fn script(&self, job_id: u64) -> Result<Vec<u8>, Error> {
        Ok(self.call(GetScriptRequest { job_id }, rpc!(get_script)).await?.script)
    }

    /// Jobs by id, all at once. Each takes about 2 KB, so use [`Client::job_pages`] for a long history.
    pub async fn jobs(&self, filter: &JobFilter) -> Result<Read<Vec<Job>>, Error> {
        let (mut all, mut pages) = (Read { value: Vec::new(), stale: false }, self.job_pages(filter));
        while let Some(page) = pages.next().await? {
            all.value.extend(page.value);
            all.stale |= page.stale;
        }
        Ok(all)
    }

    /// Jobs by id, up to 1,000 at a time. Each page is a read of its own.
    pub fn job_pages(&self, filter: &JobFilter) -> JobPages {
        let request = ListJobsRequest {
            all: filter.all,
            user: filter.user.clone().unwrap_or_default(),
            page_size: 0,
            page_token: String::new(),
            array: filter.array,
            ended_after: filter.ended_after.map(Into::into),
            steps: filter.steps,
        };
        JobPages { client: self.clone(), request: Some(request) }
    }

    /// Usage, waits and occupancy over a period. The default request is for the last 7 days, by account.
    pub async fn report(&self, request: GetReportRequest) -> Result<Read<GetReportResponse>, Error> {
        let answer = self.read(request, rpc!(get_report), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// Every node, by name.
    pub async fn nodes(&self) -> Result<Read<Vec<Node>>, Error> {
        Self::pages(|page_token| async move {
            let page =
                self.read(ListNodesRequest { page_size: 0, page_token }, rpc!(list_nodes), |page| page.stale).await?;
            Ok((page.nodes, page.next_page_token, page.stale))
        })
        .await
    }

    /// The partitions. With none configured there is one, whose name is empty.
    pub async fn partitions(&self) -> Result<Read<Vec<Partition>>, Error> {
        let answer = self.read(ListPartitionsRequest {}, rpc!(list_partitions), |answer| answer.stale).await?;
        Ok(Read { value: answer.partitions, stale: answer.stale })
    }

    /// Drains, resumes or confirms dead all of the nodes in a hostlist, or none. For operators.
    pub async fn control_nodes(&self, hostlist: &str, action: NodeAction, reason: &str) -> Result<(), Error> {
        let message = |request_id| ControlNodesRequest {
            request_id,
            nodes: hostlist.into(),
            action: action.into(),
            reason: reason.into(),
        };
        self.change(message, rpc!(control_nodes)).await.map(drop)
    }

    /// What keeps a job from starting, and when it starts at the latest.
    pub async fn why(&self, job_id: u64) -> Result<Read<GetWhyResponse>, Error> {
        let answer = self.read(GetWhyRequest { job_id }, rpc!(get_why), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// A partition's free nodes by block, and how many segments of this size, or of each size, they hold.
    pub async fn capacity(
        &self,
        partition: Option<&str>,
        segment: Option<u32>,
    ) -> Result<Read<GetCapacityResponse>, Error> {
        let request = GetCapacityRequest { partition: partition.unwrap_or_default().into(), segment };
        let answer = self.read(request, rpc!(get_capacity), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// The cluster's topologies, as a `topology.yaml`.
    pub async fn topology(&self) -> Result<Read<String>, Error> {
        let answer = self.read(GetTopologyRequest {}, rpc!(get_topology), |answer| answer.stale).await?;
        Ok(Read { value: answer.yaml, stale: answer.stale })
    }

    /// Replaces them with those of a `topology.yaml`, or of a `topology.conf` with no `Include`. For operators.
    pub async fn apply_topology(&self, file: &[u8], dry_run: bool) -> Result<ApplyTopologyResponse, Error> {
        let message = |request_id| ApplyTopologyRequest { request_id, file: file.into(), dry_run, reset: false };
        self.change(message, rpc!(apply_topology)).await
    }

    /// Goes back to what discovery finds. For operators.
    pub async fn reset_topology(&self) -> Result<ApplyTopologyResponse, Error> {
        self.change(
            |request_id| ApplyTopologyRequest { request_id, reset: true, ..Default::default() },
            rpc!(apply_topology),
        )
        .await
    }

    /// The versions that discovery has found for a source, by default the configured one, and how it is doing.
    pub async fn topology_history(&self, source: Option<&str>) -> Result<Read<GetTopologyHistoryResponse>, Error> {
        let request = GetTopologyHistoryRequest { source: source.unwrap_or_default().into() };
        let answer = self.read(request, rpc!(get_topology_history), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// One of those versions, in the model's JSON form.
    pub async fn topology_model(&self, source: Option<&str>, number: u64) -> Result<Read<String>, Error> {
        let request = GetTopologyModelRequest { source: source.unwrap_or_default().into(), number };
        let answer = self.read(request, rpc!(get_topology_model), |answer| answer.stale).await?;
        Ok(Read { value: answer.json, stale: answer.stale })
    }

    /// Begins a discovery. [`Client::topology_history`] says when it is over. For operators.
    pub async fn refresh_topology(&self, accept_shrink: bool) -> Result<RefreshTopologyResponse, Error> {
        self.call(RefreshTopologyRequest { accept_shrink }, rpc!(refresh_topology)).await
    }

    /// Every budget, or one and those below it, with what each has used and been owed.
    pub async fn budgets(&self, account: Option<&str>) -> Result<Read<ListBudgetsResponse>, Error> {
        let request = ListBudgetsRequest { account: account.unwrap_or_default().into() };
        let answer = self.read(request, rpc!(list_budgets), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// Gives each account its share, a number or `parent`: all of them, or none. For operators and managers.
    pub async fn set_shares(&self, shares: impl IntoIterator<Item = (&str, impl ToString)>) -> Result<(), Error> {
        let new =
            |(account, share): (&str, _)| NewShare { account: account.into(), share: ToString::to_string(&share) };
        let shares = shares.into_iter().map(new).collect();
        self.change(|request_id| SetSharesRequest { request_id, shares }, rpc!(set_shares)).await.map(drop)
    }

    /// Books nodes. The request's own `request_id` is replaced by this client's. For operators.
    pub async fn create_reservation(
        &self,
        request: CreateReservationRequest,
    ) -> Result<CreateReservationResponse, Error> {
        let for_users = (!request.users.is_empty()).then_some("a reservation for users");
        let named = (!request.name.is_empty()).then_some("a reservation's name");
        let checked = self.require_level_3(for_users.or(named)).await;
        checked.map_err(|error| error.of_change(self.choose_request_id()))?;
        self.change(|request_id| CreateReservationRequest { request_id, ..request }, rpc!(create_reservation)).await
    }

    /// The reservations that are not over.
    pub async fn reservations(&self) -> Result<Read<Vec<Reservation>>, Error> {
        let answer = self.read(ListReservationsRequest {}, rpc!(list_reservations), |answer| answer.stale).await?;
        Ok(Read { value: answer.reservations, stale: answer.stale })
    }

    /// Ends a reservation, begun or not. For operators.
    pub async fn delete_reservation(&self, id: u64) -> Result<(), Error> {
        self.change(|request_id| DeleteReservationRequest { request_id, id }, rpc!(delete_reservation)).await.map(drop)
    }

    /// The leader, and how far each controller has got.
    pub async fn cluster(&self) -> Result<Read<GetClusterResponse>, Error> {
        let answer = self.read(GetClusterRequest {}, rpc!(get_cluster), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer })
    }

    /// The cluster's configuration as TOML, defaults included.
    pub async fn config(&self) -> Result<Read<String>, Error> {
        let answer = self.read(GetConfigRequest {}, rpc!(get_config), |answer| answer.stale).await?;
        Ok(Read { value: answer.toml, stale: answer.stale })
    }

    /// Replaces the whole configuration, unless it is a `dry_run`, and gives the difference. For operators.
    ///
    /// A change that destroys something, such as a budget, is refused.
    pub async fn apply_config(&self, toml: &[u8], dry_run: bool) -> Result<Vec<ConfigChange>, Error> {
        let request = ApplyConfigRequest { toml: toml.into(), dry_run, ..Default::default() };
        Ok(self.replace_config(request).await?.changes)
    }

    /// [`Client::apply_config`], whatever the change destroys.
    pub async fn force_config(&self, toml: &[u8]) -> Result<Vec<ConfigChange>, Error> {
        let request = ApplyConfigRequest { toml: toml.into(), force: true, ..Default::default() };
        Ok(self.replace_config(request).await?.changes)
    }

    /// [`Client::apply_config`] with every option, and the whole answer. The request id is filled in.
    pub async fn replace_config(&self, request: ApplyConfigRequest) -> Result<ApplyConfigResponse, Error> {
        self.change(|request_id| ApplyConfigRequest { request_id, ..request }, rpc!(apply_config)).await
    }
}
