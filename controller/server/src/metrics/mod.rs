//! `/metrics`. Every controller gives its own, with or without a leader, and the leader adds the cluster's.
//!
//! Events are counted as they happen, in [`Meters`]. Levels are read at the scrape, so none outlives what it
//! describes. No label holds a job's or a user's name, and each has a bound, which docs/reference/metrics.md states.

mod budgets;
mod jobs;
mod meters;
mod nodes;
mod notifications;
mod own;
mod sheet;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
pub(crate) use meters::Meters;
use rackem_discovery::service::{METRICS, METRICS_TYPE, refusal, token};
use rackem_discovery::{Error, Result};
use rackem_scheduler::{Forecast, standings};
use rackem_state::Time;
use tokio::task::spawn_blocking;

use self::jobs::Jobs;
use self::sheet::Sheet;
use crate::controller::Controller;
use crate::discovery::admit;
use crate::leader::Office;

pub const PATHS: [&str; 1] = [METRICS];

/// Between looks at the jobs, so that a busy log does not wake the tally for every entry.
const PAUSE: Duration = Duration::from_millis(100);
/// However often it is scraped, the leader walks the nodes only once in this time.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// What a leader keeps between scrapes.
#[derive(Default)]
pub(crate) struct Census {
    /// `None` until the first look.
    jobs: Mutex<Option<Jobs>>,
    last: tokio::sync::Mutex<Option<(Instant, String)>>,
}

impl Census {
    fn with_jobs<T>(&self, controller: &Controller, look: impl FnOnce(&Jobs) -> T) -> T {
        let mut jobs = self.jobs.lock().expect("a panic stops the process");
        let state = controller.state();
        let jobs = jobs.get_or_insert_with(|| Jobs::of(&state));
        jobs.follow(&state, &controller.meters);
        look(jobs)
    }
}

/// Counts what happens to jobs. A scrape would be too late: finished jobs leave the state.
pub(crate) async fn follow_jobs(controller: Arc<Controller>, office: Arc<Office>) {
    let mut states = controller.states.clone();
    loop {
        let (controller, office) = (controller.clone(), office.clone());
        let _ = spawn_blocking(move || office.census.with_jobs(&controller, |_| ())).await;
        tokio::time::sleep(PAUSE).await;
        if states.changed().await.is_err() {
            return;
        }
    }
}

pub(crate) fn routes(controller: Arc<Controller>) -> Router {
    let answer = async |State(controller): State<Arc<Controller>>, headers: HeaderMap| {
        scrape(controller, &headers).await.unwrap_or_else(refusal)
    };
    PATHS.into_iter().fold(Router::new(), |routes, path| routes.route(path, get(answer))).with_state(controller)
}

async fn scrape(controller: Arc<Controller>, headers: &HeaderMap) -> Result<Response> {
    let _admitted = admit(&controller, token(headers), true).await?;
    let office = controller.office().ok();
    let (own, its_office) = (controller.clone(), office.clone());
    let mut text = spawn_blocking(move || own::text(&own, its_office.as_deref())).await.map_err(Error::internal)?;
    match office {
        // Discovery's text has the closing line.
        Some(office) => text += &leaders_text(controller, office).await?,
        None => text += "# EOF\n",
    }
    Ok((StatusCode::OK, [(CONTENT_TYPE, METRICS_TYPE)], text).into_response())
}

async fn leaders_text(controller: Arc<Controller>, office: Arc<Office>) -> Result<String> {
    // In a task of its own, so that a caller who hangs up cannot begin a second walk beside the first.
    let fresh_or_new = async move {
        let mut last = office.census.last.lock().await;
        if let Some((_, text)) = last.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return Ok(text.clone());
        }
        let (own, forecast) =
            (office.clone(), controller.forecast(&controller.state()).await.map_err(Error::internal)?);
        let walk = move || {
            let look = |jobs: &Jobs| cluster(jobs, &forecast, controller.now());
            own.census.with_jobs(&controller, look).text() + &own.discovery.metrics()
        };
        let text = spawn_blocking(walk).await.map_err(Error::internal)?;
        Ok(last.insert((Instant::now(), text)).1.clone())
    };
    tokio::spawn(fresh_or_new).await.map_err(Error::internal)?
}

fn cluster(jobs: &Jobs, forecast: &Forecast, now: Time) -> Sheet {
    let (mut sheet, state) = (Sheet::default(), jobs.state());
    jobs.write(&mut sheet, now);
    nodes::write(&mut sheet, state, forecast.capacity(), jobs.smallest_piece());
    budgets::write(&mut sheet, state, standings(state, now), now);
    let set_aside = forecast.jobs_set_aside() as f64;
    sheet.gauge("rackem_jobs_set_aside", "Jobs that the scheduler has panicked over, and leaves alone", set_aside);
    sheet
}
