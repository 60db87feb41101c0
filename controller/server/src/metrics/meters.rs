//! Counts and timings of events, since this process started.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prost::Message;
use rackem_state::{Outcome, Span};
use rackem_store::latencies;
use tonic::Code;

use super::jobs::SIZES;
use super::sheet::{Labels, Sheet, labels, seconds};

const OUTCOMES: [Outcome; 9] = [
    Outcome::Completed,
    Outcome::Failed,
    Outcome::Cancelled,
    Outcome::TimedOut,
    Outcome::NodeFailed,
    Outcome::Aborted,
    Outcome::Requeued,
    Outcome::Preempted,
    Outcome::Stalled,
];

pub struct Meters {
    /// By path, the names of the API's methods. A caller can make up any other.
    methods: BTreeMap<String, String>,
    calls: Family<Labels, Counter>,
    call_times: Family<Labels, Histogram>,
    pub commits: Histogram,
    pub passes: Histogram,
    pub applied: Counter,
    pub stale: Counter,
    pub refused: Counter,
    pub panics: Counter,
    pub submitted: Counter,
    waits: Family<Labels, Histogram>,
    pub launches: Histogram,
    stops: Family<Labels, Counter>,
}

fn waits() -> Histogram {
    Histogram::new([1.0, 10.0, 60.0, 300.0, 900.0, 3_600.0, 7_200.0, 14_400.0, 28_800.0, 86_400.0, 259_200.0])
}

fn methods() -> BTreeMap<String, String> {
    let files = prost_types::FileDescriptorSet::decode(rackem_proto::DESCRIPTORS).expect("the build wrote them").file;
    let mut methods = BTreeMap::new();
    for (file, service) in files.iter().flat_map(|file| file.service.iter().map(move |service| (file, service))) {
        for name in service.method.iter().map(|method| method.name()) {
            methods.insert(format!("/{}.{}/{name}", file.package(), service.name()), name.to_owned());
        }
    }
    methods
}

fn outcome_labels(outcome: Outcome) -> Labels {
    let word = match outcome {
        Outcome::Completed => "completed",
        Outcome::Failed => "failed",
        Outcome::Cancelled => "cancelled",
        Outcome::TimedOut => "timed_out",
        Outcome::NodeFailed => "node_failed",
        Outcome::Aborted => "aborted",
        Outcome::Requeued => "requeued",
        Outcome::Preempted => "preempted",
        Outcome::Stalled => "stalled",
    };
    labels(["outcome"], [word])
}

impl Default for Meters {
    fn default() -> Meters {
        let meters = Meters {
            methods: methods(),
            calls: Family::default(),
            call_times: Family::new_with_constructor(latencies),
            commits: latencies(),
            passes: latencies(),
            applied: Counter::default(),
            stale: Counter::default(),
            refused: Counter::default(),
            panics: Counter::default(),
            submitted: Counter::default(),
            waits: Family::new_with_constructor(waits),
            launches: Histogram::new([0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0]),
            stops: Family::default(),
        };
        // Prometheus sees no increase in a series that is born at 1.
        SIZES.into_iter().for_each(|size| drop(meters.waits.get_or_create(&labels(["size"], [size]))));
        OUTCOMES.into_iter().for_each(|outcome| drop(meters.stops.get_or_create(&outcome_labels(outcome))));
        meters
    }
}

impl Meters {
    pub fn method(&self, path: &str) -> &str {
        self.methods.get(path).map_or("other", String::as_str)
    }

    pub fn note_call(&self, method: &str, code: Code, took: Duration) {
        self.calls.get_or_create(&labels(["method", "code"], [method, &format!("{code:?}")])).inc();
        self.call_times.get_or_create(&labels(["method"], [method])).observe(took.as_secs_f64());
    }

    pub(super) fn note_wait(&self, size: &str, wait: Span) {
        self.waits.get_or_create(&labels(["size"], [size])).observe(seconds(wait.0));
    }

    pub(super) fn note_stop(&self, outcome: Outcome) {
        self.stops.get_or_create(&outcome_labels(outcome)).inc();
    }

    pub(super) fn write(&self, sheet: &mut Sheet) {
        sheet.add("rackem_api_calls", "Clients' calls that came to this controller", self.calls.clone());
        sheet.add("rackem_api_call_duration_seconds", "Until the answer began", self.call_times.clone());
        sheet.add(
            "rackem_raft_commit_duration_seconds",
            "From proposing an entry to applying it",
            self.commits.clone(),
        );
        sheet.add("rackem_planner_pass_duration_seconds", "One look at what has changed", self.passes.clone());
        sheet.add("rackem_planner_decisions", "Decisions that took effect", self.applied.clone());
        sheet.add("rackem_planner_stale_decisions", "Decisions that the state refused", self.stale.clone());
        sheet.add("rackem_scheduler_refused_decisions", "Decisions that were wrong when made", self.refused.clone());
        sheet.add("rackem_scheduler_panics", "Passes that have panicked", self.panics.clone());
        sheet.add("rackem_jobs_submitted", "Jobs accepted, each task of an array among them", self.submitted.clone());
        sheet.add("rackem_queue_wait_seconds", "Until a job's first allocation", self.waits.clone());
        sheet.add("rackem_launch_duration_seconds", "For all of an attempt's nodes to prepare", self.launches.clone());
        sheet.add("rackem_attempts_stopped", "Attempts that were told to stop", self.stops.clone());
    }
}
